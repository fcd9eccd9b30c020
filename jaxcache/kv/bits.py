"""Keeping 16-bit floats as their bits, where that lets XLA update them in place.

On CPU, jax 0.10.2 turns a whole bf16 or fp16 array into fp32 and back to scatter into it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def storage_dtype(dtype: Any) -> Any:
    packs = jax.default_backend() == "cpu" and jnp.dtype(dtype).itemsize == 2
    return jnp.uint16 if packs else dtype


def encode(values: jax.Array, storage: Any) -> jax.Array:
    return values if values.dtype == storage else _to_bits(values)


def decode(stored: jax.Array, dtype: Any) -> jax.Array:
    return stored if stored.dtype == dtype else lax.bitcast_convert_type(stored, dtype)


@jax.custom_jvp
def _to_bits(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, jnp.uint16)


@_to_bits.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    # JAX would take it for zero, without a word.
    raise TypeError("a 16-bit cache cannot be differentiated on CPU: train with layer=None")
