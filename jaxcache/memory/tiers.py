"""Which tier an array lies in, and what it takes there."""

import contextlib
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxcache.memory.stored import Stored, Tier

TIERS: tuple[Tier, ...] = ("device", "host", "disk")
_SPACES = {"host": jax.memory.Space.Host, "device": jax.memory.Space.Device}


def tier_of(array: Any) -> Tier:
    """Where an array or a `ShapeDtypeStruct` lies."""
    if isinstance(array, Stored):
        return array.tier
    if isinstance(array, np.ndarray):
        return "host"
    if isinstance(array, jax.core.Tracer):
        return "host" if jax.typeof(array).memory_space == jax.memory.Space.Host else "device"
    # Outside jit the sharding is to be believed: the type says "device" for host PRNG keys.
    return "host" if is_host(array.sharding) else "device"


def traced_in(array: Any, tier: Tier) -> Any:
    """A traced `array` in `tier`. It is put there unless its type says that it is."""
    return array if tier_of(array) == tier else jax.device_put(array, _SPACES[tier])


def is_host(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) in ("pinned_host", "unpinned_host")


def sharding_of(array: Any) -> Sharding | None:
    """The sharding that `array` is committed to or was offloaded from, if any."""
    if isinstance(array, Stored):
        return array.origin.sharding
    return getattr(array, "sharding", None) if getattr(array, "committed", True) else None


def default_sharding() -> Sharding:
    """The sharding of an array that nobody placed."""
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return jax.sharding.make_single_device_sharding(device)


def a_device(sharding: Sharding) -> Any:
    """One of this process's devices that `sharding` covers."""
    return next(iter(sharding.addressable_devices))


@functools.lru_cache(256)
def in_tier(sharding: Sharding, tier: Tier) -> Sharding:
    """`sharding` in its devices' own memory, or in their host's."""
    if tier == "device":
        return sharding.with_memory_kind("device")
    device = a_device(sharding)
    if all(memory.kind != "pinned_host" for memory in device.addressable_memories()):
        raise RuntimeError(f"{device} has no pinned_host memory: offload to 'disk' instead")
    return sharding.with_memory_kind("pinned_host")


def target_sharding(array: Any, tier: Tier, default: Sharding | None = None) -> Sharding | None:
    """Where `array` goes in `tier`. None leaves it uncommitted, as it came."""
    sharding = sharding_of(array)
    if sharding is None and tier == "device":
        return None
    return in_tier(sharding or default or default_sharding(), tier)


def outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under `jax.set_mesh`, a jitted function refuses arrays that are not on that mesh."""
    in_mesh = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if in_mesh else contextlib.nullcontext()


def shard_bytes(array: Any) -> int:
    """The bytes of `array` that one device holds."""
    sharding = sharding_of(array)
    shape = sharding.shard_shape(array.shape) if sharding else array.shape
    return math.prod(shape) * array.dtype.itemsize
