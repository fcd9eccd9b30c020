"""How many bytes of a value lie in each tier."""

import dataclasses
import math
from typing import Any

from jaxcache.memory.sizes import size_table
from jaxcache.memory.stored import Stored
from jaxcache.memory.tiers import TIERS, tier_of
from jaxcache.memory.walk import arrays_in


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Bytes per tier. It prints as a table."""

    device_bytes: int
    host_bytes: int
    disk_bytes: int

    def __repr__(self) -> str:
        return size_table({tier: getattr(self, f"{tier}_bytes") for tier in TIERS})


def report(value: Any) -> Report:
    """The bytes of `value` in each tier. An array that is reached twice counts once.

    >>> import jax.numpy as jnp, jaxcache as jc
    >>> w = jnp.zeros(1024)
    >>> jc.report({"w": w, "tied": w, "parked": jc.offload(w[:10])})
    device     4.0 KiB
    host          40 B
    disk           0 B
    """
    totals = dict.fromkeys(TIERS, 0)
    for _, array in arrays_in(value):
        element = array.encoding if isinstance(array, Stored) else array.dtype
        totals[tier_of(array)] += math.prod(array.shape) * element.itemsize
    return Report(*totals.values())
