"""Arrays that have a shape and a tier but no values, for planning."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcache.memory.stored import Origin, Stored, Tier
from jaxcache.memory.tiers import default_sharding, in_tier, sharding_of, tier_of


class _Unwritten:
    """The storage of an abstract array on disk, which a `ShapeDtypeStruct` cannot express."""

    tier: Tier = "disk"

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        raise ValueError("this array was placed from a ShapeDtypeStruct: it has no values")


def is_abstract(array: Any) -> bool:
    unwritten = isinstance(array, Stored) and isinstance(array.storage, _Unwritten)
    return unwritten or isinstance(array, jax.ShapeDtypeStruct)


def pretend_to_move(arrays: Sequence[Any], tiers: Sequence[Tier]) -> list[Any]:
    """What `move` would return, abstractly. Plain numbers are returned as they are."""
    return [
        _placeholder(array, tier) if hasattr(array, "shape") and array.shape else array
        for array, tier in zip(arrays, tiers, strict=True)
    ]


def _placeholder(array: Any, tier: Tier) -> Any:
    if tier == "disk" and tier_of(array) == "disk":
        return array
    sharding = sharding_of(array) if getattr(array, "committed", True) else None
    weak_type = array.origin.weak_type if isinstance(array, Stored) else jax.typeof(array).weak_type
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    if tier == "disk":
        origin = Origin(sharding=sharding and in_tier(sharding, "device"), weak_type=weak_type)
        return Stored(_Unwritten(), 0, array.shape, dtype, dtype, origin)
    if sharding or tier == "host":
        sharding = in_tier(sharding or default_sharding(), tier)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding, weak_type=weak_type)
