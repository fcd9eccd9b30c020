"""Named arrays of any framework and tier as `Stored` ones, which can be viewed without a copy."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache.memory import jax_arrays
from jaxcache.memory.frameworks import framework_of
from jaxcache.memory.stored import PLAIN, UNNAMED, Stored


def as_stored(arrays: Mapping[str, Any]) -> dict[str, Stored]:
    """Tied arrays keep equal keys. A JAX array is copied to this host, unless it is there."""
    seen: dict[int, Stored] = {}
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not a string")
        if id(array) not in seen:
            seen[id(array)] = stored_view(array, name)
    return {name: seen[id(array)] for name, array in arrays.items()}


def stored_view(array: Any, name: str) -> Stored:
    if type(array) is Stored and array.origin is PLAIN and array.name != UNNAMED:
        return array
    if isinstance(array, jax.Array):
        if not (array.is_fully_addressable or array.is_fully_replicated):
            from jax.experimental.multihost_utils import process_allgather

            array = process_allgather(array, tiled=True)
        else:
            array = jax_arrays.read_out(array)
    if isinstance(array, np.generic):
        array = np.asarray(array)
    if not isinstance(array, Stored):
        framework = framework_of(array)
        if fault := framework.refusal(array) if framework else f"a {type(array).__name__}":
            raise TypeError(f"{name!r} is {fault}, not an array with values")
        array = framework.describe(array)  # type: ignore[union-attr]
    if array.origin.key_dtype is not None:
        raise TypeError(f"{name!r} is a PRNG key, which torch has not: take its key_data")
    array.check_whole()
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return dataclasses.replace(array, dtype=dtype, origin=PLAIN, name=repr(name))


def float_dtype(dtype: Any) -> np.dtype:
    """A floating-point type of JAX, NumPy or torch, or its name, as NumPy's."""
    is_torch = isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))
    result = jnp.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
    if not jnp.issubdtype(result, jnp.floating):
        raise ValueError(f"dtype={dtype} is not a floating-point type")
    return result
