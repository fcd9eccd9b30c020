"""Products, with their precision, in the form that each backend runs fastest."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_FEW_ROWS = 64


def precision_for(dtype: Any) -> lax.Precision | None:
    """PyTorch does not round fp32 operands, and accelerators do unless they are told not to.

    A `jax_default_matmul_precision` that has been set comes first.
    """
    is_chosen = jax.default_matmul_precision.value is not None
    return None if is_chosen or dtype.itemsize < 4 else lax.Precision.HIGHEST


def product(pattern: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """An einsum of operands in `y`'s dtype, summed and returned in fp32 or wider."""
    precision, wide = precision_for(y.dtype), jnp.promote_types(y.dtype, jnp.float32)
    return jnp.einsum(
        pattern, x.astype(y.dtype), y, precision=precision, preferred_element_type=wide
    )


def project(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` for a `[out, in]` weight, summed and returned in fp32 or wider."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = lax.platform_dependent(rows, weight, cpu=_on_cpu, default=_dot)
    return out.reshape(*x.shape[:-1], weight.shape[0])


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    return product("...k,nk->...n", x, y)


def _on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    is_narrow = weight.dtype.itemsize == 2
    if rows == 1 and is_narrow:
        # XLA has no 16-bit matrix-vector product: `dot` would first widen the whole matrix.
        return (weight.astype(jnp.float32) * _made_once(x.astype(jnp.float32))).sum(axis=-1)[None]
    x = x.astype(weight.dtype)
    if rows == 1:
        return (weight @ x[0])[None]
    # XLA repacks a dot's right operand on every call, and shares work between threads mostly by
    # the rows of its left one. For few rows it then pays to put the matrix on the left.
    if isinstance(rows, int) and rows <= _FEW_ROWS and (inputs > outputs or not is_narrow):
        # The barrier keeps XLA from folding the transpose back into the dot.
        return lax.optimization_barrier(_dot(weight, x)).T
    return _dot(x, weight)


def _made_once(x: jax.Array) -> jax.Array:
    """XLA would fuse the making of `x` into a product, and repeat it for every output.

    On CPU a barrier does not stop that, and a division does (jax 0.10.2).
    """
    return x / lax.optimization_barrier(jnp.ones_like(x))
