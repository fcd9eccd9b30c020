"""Normalisation. Each also gives the mean and the inverse deviation that torch's gradient needs."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from interop.aten.registry import lowers

Triple = tuple[Any, Any, Any]


def _moments(x: Array, axes: Any) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _affine(x: Array, weight: Any, bias: Any) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Array, *vectors: Any) -> list[Any]:
    return [
        None if v is None else v.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 2)) for v in vectors
    ]


@lowers("native_layer_norm", 1)
def layer_norm(x: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> Triple:
    mean, variance = _moments(x, tuple(range(-len(shape), 0)))
    scale = lax.rsqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


@lowers("native_group_norm", 1)
def group_norm(
    x: Array, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> Triple:
    y, mean, scale = layer_norm(
        x.reshape(batch, groups, channels // groups * area), [0], None, None, eps
    )
    return _affine(y.reshape(x.shape), *_by_channel(x, weight, bias)), mean[..., 0], scale[..., 0]


@lowers("_native_batch_norm_legit_functional", 1)
def batch_norm(
    x: Array,
    weight: Any,
    bias: Any,
    means: Any,
    variances: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """The last two results are the new running statistics."""
    if training:
        mean, variance = (part.ravel() for part in _moments(x, (0, *range(2, x.ndim))))
    else:
        mean, variance = means, variances.astype(x.dtype)
    scale = lax.rsqrt(variance + eps)
    shift, gain, bias = _by_channel(x, mean, scale if weight is None else scale * weight, bias)
    y = _affine(x - shift, gain, bias)
    if not training:
        return y, jnp.zeros(0), jnp.zeros(0), means, variances
    if means is not None:
        count = x.size // x.shape[1]
        means = means + momentum * (mean - means)
        variances = variances + momentum * (variance * count / (count - 1) - variances)
    return y, mean, scale, *lax.stop_gradient((means, variances))


lowers("_native_batch_norm_legit", 1)(lambda *args: batch_norm(*args)[:3])


@lowers("_native_batch_norm_legit_no_training", 1)
def fixed_batch_norm(
    x: Array, weight: Any, bias: Any, means: Any, variances: Any, *rest: Any
) -> Any:
    return batch_norm(x, weight, bias, means, variances, False, *rest)[:3]


@lowers("_native_batch_norm_legit.no_stats", 1)
def forgetful_batch_norm(x: Array, weight: Any, bias: Any, *rest: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest)[:3]


def _input_gradient(gradient: Array, normed: Array, scale: Array, axes: Any) -> Array:
    centred = gradient - gradient.mean(axes, keepdims=True)
    return scale * (centred - normed * (gradient * normed).mean(axes, keepdims=True))


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Array, x: Array, shape: list[int], mean: Array, scale: Array, weight: Any, *_: Any
) -> Triple:
    normed, rows = (x - mean) * scale, tuple(range(x.ndim - len(shape)))
    inner = _input_gradient(
        _affine(gradient, weight, None), normed, scale, tuple(range(-len(shape), 0))
    )
    return inner, (gradient * normed).sum(rows), gradient.sum(rows)


@lowers("native_group_norm_backward")
def group_norm_backward(
    gradient: Array, x: Array, mean: Array, scale: Array, weight: Any, *_: Any
) -> Triple:
    grouped, others = (*mean.shape, math.prod(x.shape[1:]) // mean.shape[1]), (0, *range(2, x.ndim))
    normed = (x.reshape(grouped) - mean[..., None]) * scale[..., None]
    weighed = _affine(gradient, *_by_channel(x, weight, None)).reshape(grouped)
    inner = _input_gradient(weighed, normed, scale[..., None], -1).reshape(x.shape)
    return inner, (gradient * normed.reshape(x.shape)).sum(others), gradient.sum(others)
