"""Operators kept whole because their decompositions have NaN gradients, or others at a corner."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from interop.aten.products import matmul
from interop.aten.reductions import axes_of, variance
from interop.aten.registry import lowers


def _root(x: Array) -> Array:
    """Its gradient at zero is zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@lowers("softplus", 1)
def softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


lowers("mish", 1)(jax.nn.mish)
lowers("sinc", 1)(jnp.sinc)
lowers("hypot", 2)(jnp.hypot)


@lowers("celu", 1)
def celu(x: Array, alpha: float) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


@lowers("hardsigmoid", 1)
def hardsigmoid(x: Array) -> Array:
    return jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 3) / 6))


lowers("hardswish", 1)(lambda x: x * hardsigmoid(x))


@lowers("atan2", 2)
def atan2(y: Array, x: Array) -> Array:
    is_origin = (x == 0) & (y == 0)
    angle = jnp.arctan2(y, jnp.where(is_origin, 1, x))
    return jnp.where(is_origin, jax.lax.stop_gradient(jnp.arctan2(y, x)), angle)


@lowers("xlogy.Tensor", 2)
def xlogy(x: Array, y: Array) -> Array:
    return x * jnp.log(jnp.where((x == 0) & ((y <= 0) | (y == jnp.inf)), 1, y))


@lowers("special_xlog1py", 2)
def xlog1py(x: Array, y: Array) -> Array:
    return x * jnp.log1p(jnp.where((x == 0) & ((y <= -1) | (y == jnp.inf)), 0, y))


@lowers("std.correction", 1)
def deviation(x: Array, dims: Any, *, correction: Any, keepdim: bool) -> Array:
    # Equal values must give exactly zero, which their rounded mean might not.
    top = jax.lax.stop_gradient(x.max(axes_of(x, dims), keepdims=True)) if x.size else 0
    return _root(variance(x - top, dims, correction=correction, keepdim=keepdim))


@lowers("_euclidean_dist", 2)
def euclidean_distances(x: Array, y: Array) -> Array:
    squares = jnp.square(x).sum(-1)[..., :, None] + jnp.square(y).sum(-1)[..., None, :]
    return _root(squares - 2 * matmul(x, y.mT))


@jax.custom_jvp
def _cross_entropy(p: Array, target: Array) -> Array:
    return (target - 1) * jnp.log1p(-p).clip(-100) - target * jnp.log(p).clip(-100)


_cross_entropy.defjvps(
    lambda dp, _, p, target: dp * (p - target) / (p * (1 - p)).clip(1e-12),
    lambda dtarget, _, p, target: dtarget * (jnp.log1p(-p).clip(-100) - jnp.log(p).clip(-100)),
)


@lowers("binary_cross_entropy", 3)
def binary_cross_entropy(p: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    losses = _cross_entropy(p, target) * (1 if weight is None else weight)
    return (losses, losses.mean(), losses.sum())[reduction]
