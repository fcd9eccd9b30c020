"""The budgets that apply when the caller gives none."""

import sys
from typing import Any

import jax

from jaxcache.memory.capacity import free_device_bytes, free_host_bytes, pinned_limit
from jaxcache.memory.tiers import shard_bytes
from jaxcache.streaming.arguments import Arguments

UNLIMITED = sys.maxsize


def available_on_device(device: Any, arguments: Arguments) -> int:
    """What `device` has free, and what the arguments already take of it."""
    free = free_device_bytes(device)
    return UNLIMITED if free is None else free + held(arguments, "device")


def available_on_host(device: Any, arguments: Arguments, device_budget: int) -> int:
    """Most of the RAM that is free or holds the arguments."""
    available = free_host_bytes() + held(arguments, "host")
    if device.platform == "cpu":  # its device memory is this same RAM
        available += held(arguments, "device") - device_budget
    return max(min(available, pinned_limit(device) or UNLIMITED), 0) * 4 // 5


def held(arguments: Arguments, tier: str) -> int:
    leaves, tiers = arguments.leaves, arguments.tiers
    there = (
        i for i in set(arguments.leaders) if isinstance(leaves[i], jax.Array) and tiers[i] == tier
    )
    return sum(shard_bytes(leaves[i]) for i in there)
