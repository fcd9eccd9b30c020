"""torch's dtypes as NumPy's, which are also JAX's."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype of the same name. If there is none, raw bytes that carry the name."""
    name = str(dtype).removeprefix("torch.")
    if name in np.sctypeDict and np.dtype(name).itemsize == dtype.itemsize:
        return np.dtype(name)
    return np.dtype([(str(dtype), f"V{dtype.itemsize}")])


@functools.cache
def torch_dtype(dtype: Any) -> Any:
    """Undoes `numpy_dtype`. None if torch has no such type."""
    known = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    return next((value for value in known if numpy_dtype(value) == dtype), None)


def is_narrow(dtype: Any) -> bool:
    """Whether this is an integer of under a byte, which JAX packs and DLPack cannot carry."""
    return jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8
