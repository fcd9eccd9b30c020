"""How many bytes of a value lie in each tier."""

import dataclasses
import math
from typing import Any

import jax

from jaxcache.memory.frameworks import framework_of
from jaxcache.memory.regions import is_one_view, regions, view_of
from jaxcache.memory.sizes import size_table
from jaxcache.memory.stored import Stored, is_split, local_shards
from jaxcache.memory.tiers import TIERS, shard_bytes, tier_of
from jaxcache.memory.walk import Holder, flatten


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Bytes per tier. It prints as a table."""

    device_bytes: int
    host_bytes: int
    disk_bytes: int

    def __repr__(self) -> str:
        return size_table({tier: getattr(self, f"{tier}_bytes") for tier in TIERS})


def report(value: Any) -> Report:
    """The bytes of `value` that this process holds in each tier. Shared ones count once.

    >>> import jax.numpy as jnp, jaxcache as jc
    >>> w = jnp.zeros(1024)
    >>> jc.report({"w": w, "tied": w, "parked": jc.offload(w[:10])})
    device     4.0 KiB
    host          40 B
    disk           0 B
    """
    arrays = flatten(value)[0]
    while any(isinstance(array, Holder) for array in arrays):
        arrays = flatten([x.contents() if isinstance(x, Holder) else x for x in arrays])[0]
    return measure(arrays)


def measure(arrays: list[Any]) -> Report:
    """The report of distinct arrays."""
    totals = dict.fromkeys(TIERS, 0)
    views = []
    for array in arrays:
        if isinstance(array, Stored) or framework_of(array):
            views.append(view_of(array))
        else:
            totals[tier_of(array)] += _local_bytes(array)
    for region in regions(views, touching=False):
        nbytes = region.stop - region.start
        if is_one_view(region, views):  # the gaps are another array's
            nbytes = min(nbytes, views[region.members[0]].layout.nbytes)
        totals[region.storage.tier] += nbytes
    return Report(*totals.values())


def _local_bytes(array: Any) -> int:
    if not isinstance(array, jax.core.Tracer) and is_split(array.sharding):
        return len(local_shards(array.sharding, array.shape)) * shard_bytes(array)
    return math.prod(array.shape) * array.dtype.itemsize
