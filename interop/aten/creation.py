"""Operators that make a tensor, at random too. Devices and memory formats mean nothing here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from interop.aten.registry import Context, cast, lowers, widened


@lowers("empty.memory_format empty_strided empty_permuted")
def empty(size: list[int], *_: Any, context: Context) -> Array:
    return jnp.zeros(size, context.dtype)


@lowers("full")
def full(size: list[int], value: Any, *, context: Context) -> Array:
    return jnp.full(size, cast(value, context.dtype))


@lowers("full_like fill.Scalar fill.Tensor")
def full_like(x: Array, value: Any, *, context: Context) -> Array:
    return full(list(x.shape), value, context=context)


@lowers("scalar_tensor")
def scalar(value: Any, *, context: Context) -> Array:
    return cast(value, context.dtype)


@lowers("arange.start_step")
def arange(start: Any, end: Any, step: Any, *, context: Context) -> Array:
    is_whole = all(isinstance(x, int) for x in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    return start + step * jnp.arange(count, dtype=widened(context.dtype))


@lowers("rand", is_random=True)
def uniform(size: list[int], *, context: Context) -> Array:
    return jax.random.uniform(context.key, size, context.dtype)


@lowers("randn", is_random=True)
def normal(size: list[int], *, context: Context) -> Array:
    return jax.random.normal(context.key, size, context.dtype)


lowers("rand_like", is_random=True)(lambda x, *, context: uniform(x.shape, context=context))
lowers("randn_like", is_random=True)(lambda x, *, context: normal(x.shape, context=context))


@lowers("randperm", is_random=True)
def permutation(count: int, *, context: Context) -> Array:
    return jax.random.permutation(context.key, count)


@lowers("bernoulli.p", is_random=True)
def bernoulli(x: Array, chance: float, *, context: Context) -> Array:
    return jax.random.bernoulli(context.key, chance, x.shape)


@lowers("native_dropout", 1, is_random=True)
def dropout(x: Array, rate: float, train: bool | None, *, context: Context) -> tuple[Array, Array]:
    if train is False or not rate:
        return x, jnp.ones(x.shape, bool)
    is_kept = jax.random.bernoulli(context.key, 1 - rate, x.shape)
    return x * is_kept * (1 / (1 - rate) if rate < 1 else 0), is_kept


@lowers("randint.low", is_random=True)
def integers(low: int, high: int, size: list[int], *, context: Context) -> Array:
    return jax.random.randint(context.key, size, cast(low, int), cast(high, int))


@lowers("uniform", is_random=True)
def uniform_between(x: Array, low: float, high: float, *, context: Context) -> Array:
    return jax.random.uniform(context.key, x.shape, context.dtype, low, high)


@lowers("normal_functional", is_random=True)
def normal_around(x: Array, mean: float, deviation: float, *, context: Context) -> Array:
    return mean + deviation * normal(list(x.shape), context=context)


@lowers("exponential", is_random=True)
def exponential(x: Array, rate: float, *, context: Context) -> Array:
    """Never zero, as its logarithm is taken for Gumbel noise."""
    least = jnp.finfo(context.dtype).tiny
    return (jax.random.exponential(context.key, x.shape, widened(context.dtype)) / rate).clip(least)
