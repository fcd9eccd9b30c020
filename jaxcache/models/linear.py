"""The product with a weight matrix, in the form that each backend runs fastest."""

import math

import jax
import jax.numpy as jnp
from jax import lax

# Up to this many rows, fp32 on CPU is faster with the matrix on the left.
_FEW_ROWS = 32


def project(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` for a `[out, in]` weight, summed and returned in fp32 or wider."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(weight.dtype)
    out = lax.platform_dependent(rows, weight, cpu=_on_cpu, default=_dot)
    return out.reshape(*x.shape[:-1], weight.shape[0])


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    wide = jnp.promote_types(y.dtype, jnp.float32)
    # By default accelerators round fp32 operands to fewer bits; PyTorch does not.
    precision = lax.Precision.HIGHEST if y.dtype == wide else None
    return jnp.einsum("...k,nk->...n", x, y, precision=precision, preferred_element_type=wide)


def _on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    # XLA's CPU dot repacks its right operand on every call, which costs more than reading it.
    rows = x.shape[0]
    if weight.dtype.itemsize == 2:
        if rows != 1:
            return _dot(x, weight)
        return (weight.astype(jnp.float32) * x.astype(jnp.float32)).sum(axis=-1)[None]
    if rows == 1:
        return (weight @ x[0])[None]
    if rows <= _FEW_ROWS:
        # The barrier keeps XLA from folding the transpose back into the dot.
        return lax.optimization_barrier(_dot(weight, x)).T
    return _dot(x, weight)
