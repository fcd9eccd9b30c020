"""Arrays that have a shape and a tier but no values, for planning."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxcache.memory.stored import Origin, Stored, Tier
from jaxcache.memory.tiers import target_sharding, tier_of


class _Unwritten:
    """The storage of an abstract array on disk, which a `ShapeDtypeStruct` cannot express."""

    tier: Tier = "disk"

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        raise ValueError("this array was placed from a ShapeDtypeStruct: it has no values")


class StandIn(jax.ShapeDtypeStruct):
    """Stands for one real array. Unlike a plain `ShapeDtypeStruct`, given twice it counts once."""


def holds_values(leaf: Any) -> bool:
    if isinstance(leaf, Stored):
        return not isinstance(leaf.storage, _Unwritten)
    return isinstance(leaf, jax.Array | np.ndarray)


def pretend_to_move(
    arrays: Sequence[Any], tiers: Sequence[Tier], default: Sharding | None = None
) -> list[Any]:
    """What `move` would return, abstractly. Plain numbers are returned as they are."""
    stand_ins: dict[int, Any] = {}

    def pretend(array: Any, tier: Tier) -> Any:
        if holds_values(array):
            return stand_ins.setdefault(id(array), _abstract(array, tier, default, StandIn))
        if isinstance(array, Stored | jax.ShapeDtypeStruct):
            return _abstract(array, tier, default, jax.ShapeDtypeStruct)
        return array

    return list(map(pretend, arrays, tiers))


def _abstract(array: Any, tier: Tier, default: Sharding | None, kind: type) -> Any:
    if tier == "disk" and tier_of(array) == "disk":
        return array
    weak_type = array.origin.weak_type if isinstance(array, Stored) else jax.typeof(array).weak_type
    dtype: Any = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    if tier == "disk":
        origin = Origin(sharding=target_sharding(array, "device"), weak_type=weak_type)
        return Stored(_Unwritten(), 0, array.shape, dtype, dtype, origin)
    sharding = target_sharding(array, tier, default)
    return kind(array.shape, dtype, sharding=sharding, weak_type=weak_type)
