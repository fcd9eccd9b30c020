"""Pooling over the last one, two or three axes."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from interop.aten.products import per_axis
from interop.aten.registry import limits, lowers


class _Axis(NamedTuple):
    length: int
    size: int  # of the window
    stride: int
    padding: int
    dilation: int
    windows: int

    @property
    def pads(self) -> tuple[int, int]:
        end = (self.windows - 1) * self.stride + self.dilation * (self.size - 1) + 1
        return self.padding, max(end - self.length - self.padding, 0)


def _axes(
    count: int, x: Array, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[_Axis]:
    axes = []
    settings = (per_axis(values, count) for values in (size, stride or size, padding, dilation))
    for length, k, s, p, d in zip(x.shape[-count:], *settings, strict=True):
        windows = (length + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil) // s + 1
        # A window may hang over the end, but it may not start in the padding there.
        axes.append(_Axis(length, k, s, p, d, windows - (ceil and (windows - 1) * s >= length + p)))
    return axes


def _reduce(x: Array, neutral: Any, op: Any, axes: list[_Axis]) -> Array:
    ones = (1,) * (x.ndim - len(axes))
    sizes, strides, dilations = (ones + tuple(axis[i] for axis in axes) for i in (1, 2, 4))
    pads = [(0, 0)] * len(ones) + [axis.pads for axis in axes]
    y = lax.reduce_window(x, np.array(neutral, x.dtype), op, sizes, strides, pads, None, dilations)
    return y[(..., *(slice(axis.windows) for axis in axes))]


def max_pool_with_indices(count: int, x: Array, *options: Any) -> tuple[Array, Array]:
    axes, rows = _axes(count, x, *options), x.shape[:-count]
    # Each window's places in the flattened axes, with -1 for padding.
    places, inside = np.zeros((), int), np.ones((), bool)
    for i, axis in enumerate(axes):
        own = np.arange(axis.windows)[:, None] * axis.stride + np.arange(axis.size) * axis.dilation
        own = np.expand_dims(own - axis.padding, [j for j in range(2 * count) if j % count != i])
        places, inside = places * axis.length + own, inside & (own >= 0) & (own < axis.length)
    places = np.where(inside, places, -1).reshape(*places.shape[:count], -1)
    places = np.take_along_axis(places, np.argsort(places < 0, axis=-1, kind="stable"), -1)
    windows = jnp.where(
        places >= 0, x.reshape(*rows, math.prod(x.shape[-count:]))[..., places], limits(x.dtype)[0]
    )
    best = windows.argmax(axis=-1, keepdims=True)
    values, indices = (
        jnp.take_along_axis(jnp.broadcast_to(a, windows.shape), best, -1) for a in (windows, places)
    )
    return values[..., 0], indices[..., 0]


def max_pool(count: int, x: Array, *options: Any) -> Array:
    axes = _axes(count, x, *options)
    if any(axis.dilation > 1 for axis in axes):  # for which JAX has no gradient
        return max_pool_with_indices(count, x, *options)[0]
    return _reduce(x, limits(x.dtype)[0], lax.max, axes)


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(gradient: Array, x: Array, *options: Any) -> Array:
    rows, (height, width) = math.prod(x.shape[:-2]), x.shape[-2:]
    gradient, indices = (a.reshape(rows, math.prod(a.shape[-2:])) for a in (gradient, options[-1]))
    sums = (
        jnp.zeros((rows, height * width), x.dtype)
        .at[jnp.arange(rows)[:, None], indices]
        .add(gradient)
    )
    return sums.reshape(x.shape)


def average_pool(
    count: int,
    x: Array,
    size: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: Any = None,
) -> Array:
    axes, divisors = _axes(count, x, size, stride, padding, 1, ceil), np.ones(())
    for axis in axes:
        starts, margin = (
            np.arange(axis.windows) * axis.stride - axis.padding,
            axis.padding * counts_padding,
        )
        ends = np.minimum(starts + axis.size, axis.length + margin)
        divisors = np.multiply.outer(divisors, ends - np.maximum(starts, -margin))
    total = _reduce(x, 0, lax.add, axes)
    return lax.div(total, jnp.full(total.shape, divisor or divisors, x.dtype))


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d", 1)
def adaptive_average_pool(x: Array, sizes: list[int]) -> Array:
    for dim, count in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[dim]
        if count and length % count == 0:
            x = x.reshape(*x.shape[:dim], count, length // count, *x.shape[dim + 1 :]).mean(dim + 1)
            continue
        bins, places = np.arange(count)[:, None], np.arange(length)
        inside = (places >= bins * length // max(count, 1)) & (places * count < (bins + 1) * length)
        shares = (inside / inside.sum(axis=1, keepdims=True)).astype(x.dtype)
        x = jnp.moveaxis(jnp.tensordot(shares, x, (1, dim), precision="highest"), 0, dim)
    return x


@lowers("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(gradient: Array, x: Array) -> Array:
    return jax.vjp(lambda x: adaptive_average_pool(x, list(gradient.shape[-2:])), x)[1](gradient)[0]


@lowers("avg_pool2d_backward")
def average_pool_backward(gradient: Array, x: Array, *options: Any) -> Array:
    return jax.vjp(lambda x: average_pool(2, x, *options), x)[1](gradient)[0]


for _count in 1, 2, 3:
    lowers(f"avg_pool{_count}d", 1)(functools.partial(average_pool, _count))
    lowers(f"max_pool{_count}d")(functools.partial(max_pool, _count))
for _count in 2, 3:
    lowers(f"max_pool{_count}d_with_indices")(functools.partial(max_pool_with_indices, _count))
