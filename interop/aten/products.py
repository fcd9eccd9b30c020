"""Matrix products, convolution and attention, each kept whole."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from interop.aten.creation import dropout
from interop.aten.registry import Context, lowers, widened
from jaxcache import kv
from jaxcache.kv.products import precision_for

_LARGEST_SCORES = 1 << 22  # for one head, beyond which attention goes in blocks


def _einsum(pattern: str, x: Array, y: Array) -> Array:
    return jnp.einsum(
        pattern, x, y, precision=precision_for(x.dtype), preferred_element_type=widened(x.dtype)
    )


@lowers("mm bmm")
def matmul(x: Array, y: Array) -> Array:
    return _einsum("...mk,...kn->...mn", x, y)


@lowers("addmm")
def add_matmul(addend: Array, x: Array, y: Array, *, beta: Any, alpha: Any) -> Array:
    result = matmul(x, y) * alpha
    return result + addend * beta if beta else result  # Zero times NaN is nothing, here.


@lowers("linear")
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y = _einsum("...k,nk->...n" if weight.ndim == 2 else "...k,k->...", x, weight)
    return y if bias is None else y + bias


def per_axis(values: Any, count: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else list(values)
    return tuple(values * count if len(values) == 1 else values)


@lowers("convolution")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: int,
) -> Array:
    count = x.ndim - 2
    stride, padding, dilation, extra = (
        per_axis(v, count) for v in (stride, padding, dilation, extra)
    )
    pairs, spread = [(size, size) for size in padding], (1,) * count
    if is_transposed:  # a plain convolution of the input, spread out, with the window reversed
        inputs, outputs, *window = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
        weight = jnp.flip(
            weight.reshape(groups * outputs, inputs // groups, *window), range(2, x.ndim)
        )
        reaches = (d * (size - 1) - p for d, size, p in zip(dilation, window, padding, strict=True))
        pairs = [(reach, reach + more) for reach, more in zip(reaches, extra, strict=True)]
        stride, spread = spread, stride
    y = lax.conv_general_dilated(
        x,
        weight,
        stride,
        pairs,
        spread,
        dilation,
        feature_group_count=groups,
        precision=precision_for(x.dtype),
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * count)


@lowers("convolution_backward")
def convolution_backward(gradient: Array, x: Array, weight: Array, _: Any, *options: Any) -> Any:
    back = jax.vjp(lambda x, weight: convolution(x, weight, None, *options[:-1]), x, weight)[1]
    return *back(gradient), gradient.sum((0, *range(2, x.ndim)))


@lowers("scaled_dot_product_attention", is_random=True)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    rate: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    context: Context,
) -> Array:
    tokens, slots = q.shape[-2], k.shape[-2]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    is_regular = q.ndim == k.ndim == 4 and len(q) == len(k) and k.shape[:3] == v.shape[:3]
    if is_regular and mask is None and not rate and tokens * slots > _LARGEST_SCORES:
        return _in_blocks(q, k, v, is_causal, scale)
    # The heads that share a key head get an axis of their own, along which keys are broadcast.
    is_grouped = enable_gqa and q.shape[-3] != k.shape[-3]
    grouped = (*q.shape[:-3], k.shape[-3], -1, tokens) if is_grouped else ()
    if is_grouped:
        scores = _einsum("...gtd,...sd->...gts", q.reshape(*grouped, q.shape[-1]), k)
        scores = scores.reshape(*q.shape[:-1], slots)
    else:
        scores = _einsum("...td,...sd->...ts", q, k)
    mask = jnp.tri(tokens, slots, dtype=bool) if is_causal else mask
    scores *= scale
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    # A query that sees nothing gives zeros.
    top = lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = weights.sum(axis=-1, keepdims=True)
    weights = dropout(weights / jnp.where(total == 0, 1, total), rate, True, context=context)[0]
    if is_grouped:
        out = _einsum("...gts,...sd->...gtd", weights.astype(v.dtype).reshape(*grouped, slots), v)
        return out.reshape(*q.shape[:-1], v.shape[-1])
    return matmul(weights.astype(v.dtype), v)


def _in_blocks(q: Array, k: Array, v: Array, is_causal: bool, scale: float) -> Array:
    queries, keys = (jnp.tile(jnp.arange(x.shape[2]), (len(x), 1)) for x in (q, k))
    attend = functools.partial(
        kv.attend, None, key_positions=None if q.shape[2] == k.shape[2] else keys
    )
    mask = kv.masks.causal if is_causal else kv.masks.bidirectional
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return attend(q, k, v, queries, mask, scale)[0].swapaxes(1, 2)
