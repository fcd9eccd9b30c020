"""The precision of a product."""

import jax
import jax.numpy as jnp
from jax import lax


def product(pattern: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """An einsum of operands in `y`'s dtype, summed and returned in fp32 or wider."""
    wide = jnp.promote_types(y.dtype, jnp.float32)
    # By default accelerators round fp32 operands to fewer bits; PyTorch does not.
    precision = lax.Precision.HIGHEST if y.dtype == wide else None
    return jnp.einsum(
        pattern, x.astype(y.dtype), y, precision=precision, preferred_element_type=wide
    )
