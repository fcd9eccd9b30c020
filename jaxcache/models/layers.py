"""Layers whose weights lie as PyTorch's do, so that a checkpoint's bytes are used as they are.

Values between the layers are fp32, whatever the weights are. They are rounded only where a product
takes them, which is more exact than PyTorch's way, and spares the CPU a rounding at every step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcache.kv.products import project

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def weight(shape: tuple[int, ...], dtype: Any) -> nnx.Param[Any]:
    """A weight without values: these models are built to be filled from a checkpoint."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, dtype: Any) -> None:
        self.weight = weight((outputs, inputs), dtype)
        self.bias = weight((outputs,), dtype) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight.get_value())
        return y if self.bias is None else y + self.bias.get_value()

    def heads(self, x: jax.Array, dim: int) -> jax.Array:
        """The output as `[batch, tokens, heads, dim]`."""
        y = self(x)
        return y.reshape(*y.shape[:2], y.shape[2] // dim, dim)

    def of_heads(self, x: jax.Array) -> jax.Array:
        """The output for `[batch, tokens, heads, dim]`."""
        return self(x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]))


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int, *, dtype: Any) -> None:
        self.weight = weight((count, width), dtype)

    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """A token outside the table gives NaN, unless it is padding."""
        table, tokens = jnp.asarray(self.weight.get_value()), jnp.where(positions < 0, 0, tokens)
        rows = table.at[tokens].get(mode="fill", wrap_negative_indices=False)
        return rows.astype(jnp.promote_types(rows.dtype, jnp.float32))

    def logits(self, x: jax.Array) -> jax.Array:
        return project(x, self.weight.get_value())


class RMSNorm(nnx.Module):
    """With `from_one`, as in Gemma, the weight is what is added to a scale of one."""

    def __init__(self, width: int, *, eps: float, dtype: Any, from_one: bool = False) -> None:
        self.weight = weight((width,), dtype)
        self.eps, self.from_one = eps, from_one

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps)
        gain = self.weight.get_value().astype(x.dtype)
        return x * scale * (1 + gain if self.from_one else gain)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, *, dtype: Any) -> None:
        self.weight, self.bias = weight((width,), dtype), weight((width,), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-5)
        return x * self.weight.get_value() + self.bias.get_value()
