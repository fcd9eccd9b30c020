"""Operators that rearrange. Export has already turned each write to a view into a new tensor."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from interop.aten.registry import Context, cast, lowers

# A `detach` is by now only a view: see `interop.functions.exporting`.
lowers("alias clone detach _to_copy lift_fresh_copy")(lambda x: x)
lowers("view _unsafe_view")(lambda x, size: x.reshape(size))
lowers("permute")(lambda x, dims: x.transpose(dims))
lowers("unsqueeze")(jnp.expand_dims)
lowers("flip")(lambda x, dims: jnp.flip(x, dims) if x.ndim else x)
lowers("repeat")(jnp.tile)
lowers("diagonal")(jnp.diagonal)
lowers("copy")(lambda x, source, non_blocking: jnp.broadcast_to(source, x.shape))
lowers("sym_size.int")(lambda x, dim: x.shape[dim])
lowers("sym_numel")(lambda x: x.size)


def along(dim: int, ndim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % ndim), index)


@lowers("expand")
def expand(x: Array, size: list[int]) -> Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [old if new == -1 else new for old, new in zip(own, size, strict=True)]
    )


@lowers("squeeze.dim squeeze.dims")
def squeeze(x: Array, dims: Any) -> Array:
    return x.squeeze([dim for dim in np.atleast_1d(dims).tolist() if x.ndim and x.shape[dim] == 1])


@lowers("select.int")
def select(x: Array, dim: int, index: Any) -> Array:
    return x[along(dim, x.ndim, index)]


@lowers("slice.Tensor")
def slice_of(x: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    first, stop, _ = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, first, max(stop, first), step, dim % x.ndim)


@lowers("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    return x.at[along(dim, x.ndim, index)].set(source.astype(x.dtype))


@lowers("slice_scatter")
def slice_scatter(x: Array, source: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    return select_scatter(x, source, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


@lowers("diagonal_scatter")
def diagonal_scatter(x: Array, source: Array, offset: int, first: int, second: int) -> Array:
    places = jnp.diagonal(jnp.arange(x.size).reshape(x.shape), offset, first, second)
    return x.ravel().at[places].set(source.astype(x.dtype)).reshape(x.shape)


@lowers("split_with_sizes")
def split(x: Array, sizes: list[int], dim: int) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(sizes))[:-1], dim)


@lowers("cat")
def concatenate(parts: list[Array], dim: int, *, context: Context) -> Array:
    # torch passes over an empty vector, whatever the rank of the others.
    kept = [part.astype(context.dtype) for part in parts if part.shape != (0,)]
    return jnp.concatenate(kept, dim) if kept else parts[0]


@lowers("as_strided")
def as_strided(x: Array, size: Any, stride: Any, offset: Any, *, context: Context) -> Array:
    storage, places = _in_storage(x, size, stride, offset, context.operands[0])
    return storage[places]


@lowers("as_strided_scatter")
def as_strided_scatter(
    x: Array, source: Array, size: Any, stride: Any, offset: Any, *, context: Context
) -> Array:
    storage, places = _in_storage(x, size, stride, offset, context.operands[0])
    order = np.array(context.operands[0].dim_order(), int)
    return (
        storage.at[places]
        .set(source)
        .reshape(np.array(x.shape, int)[order])
        .transpose(np.argsort(order))
    )


def _in_storage(x: Array, size: Any, stride: Any, offset: Any, like: Any) -> tuple[Array, Array]:
    """`x` as it lay in torch's memory, and the places in that of a view's elements."""
    order, own_offset = like.dim_order(), like.storage_offset()
    start = 0 if offset is None else offset - own_offset
    last = start + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if not like.permute(order).is_contiguous() or (
        math.prod(size) and (start < 0 or last >= x.size)
    ):
        raise NotImplementedError("as_strided reads memory that is not its operand's own")
    places = sum(lax.broadcasted_iota(int, size, i) * step for i, step in enumerate(stride))
    return x.transpose(order).ravel(), jnp.asarray(start + places)


def _pairs(padding: list[int], ndim: int) -> list[tuple[int, int]]:
    """torch lists the last axis first."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@lowers("constant_pad_nd")
def pad(x: Array, padding: list[int], value: Any) -> Array:
    return lax.pad(x, cast(value, x.dtype), [(*pair, 0) for pair in _pairs(padding, x.ndim)])


def _padded(x: Array, padding: list[int], mode: str) -> Array:
    pairs = _pairs(padding, x.ndim)
    x = jnp.pad(x, [(max(a, 0), max(b, 0)) for a, b in pairs], mode)
    return lax.pad(x, jnp.zeros((), x.dtype), [(min(a, 0), min(b, 0), 0) for a, b in pairs])


for _name, _mode in ("reflection", "reflect"), ("replication", "edge"):
    _names = " ".join(f"{_name}_pad{n}d" for n in (1, 2, 3))
    lowers(_names)(lambda x, padding, mode=_mode: _padded(x, padding, mode))
