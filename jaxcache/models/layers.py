"""Layers whose weights lie as PyTorch's do, so that a checkpoint's bytes are used as they are.

Values between the layers are fp32, whatever the weights are. They are rounded only where a product
takes them, which is more exact than PyTorch's way, and spares the CPU a rounding at every step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcache.models.linear import project


def _weight(shape: tuple[int, ...], dtype: Any) -> nnx.Param[Any]:
    """A weight without values: these models are built to be filled from a checkpoint."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, dtype: Any) -> None:
        self.weight = _weight((outputs, inputs), dtype)
        self.bias = _weight((outputs,), dtype) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight.get_value())
        return y if self.bias is None else y + self.bias.get_value()


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int, *, dtype: Any) -> None:
        self.weight = _weight((count, width), dtype)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """A token outside the vocabulary gives NaN."""
        table = jnp.asarray(self.weight.get_value())
        rows = table.at[tokens].get(mode="fill", wrap_negative_indices=False)
        return rows.astype(jnp.promote_types(rows.dtype, jnp.float32))


class RMSNorm(nnx.Module):
    def __init__(self, width: int, *, eps: float, dtype: Any) -> None:
        self.weight = _weight((width,), dtype)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps)
        return x * scale * self.weight.get_value()
