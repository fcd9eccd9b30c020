"""Operators that read or write by index. Where torch would raise, a float is read as NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from interop.aten.registry import cast, limits, lowers
from interop.aten.shapes import along

# Only indexing with brackets counts from the end.
_STRICT: dict[str, Any] = {"mode": "fill", "wrap_negative_indices": False}


def _as_index(indices: list[Any]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == bool for index in indices):
        raise NotImplementedError("indexing by a mask has a size that depends on it: use where")
    return tuple(slice(None) if index is None else index for index in indices)


@lowers("index.Tensor _unsafe_index.Tensor")
def index(x: Array, indices: list[Any]) -> Array:
    return x.at[_as_index(indices)].get(mode="fill")


@lowers("index_put _unsafe_index_put")
def index_put(x: Array, indices: list[Any], values: Array, accumulate: bool) -> Array:
    values, (*whole, mask) = values.astype(x.dtype), indices
    if mask is not None and mask.dtype == bool and all(part is None for part in whole):
        rest = x.ndim - len(whole) - mask.ndim
        if values.size == 1 or values.ndim <= rest:  # the same for each place
            values = values.reshape(()) if values.size == 1 else values
            mask = mask.reshape(*mask.shape, *[1] * rest)
            return jnp.where(mask, x + values if accumulate else values, x)
    places = x.at[_as_index(indices)]
    return places.add(values) if accumulate else places.set(values)


@lowers("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    rows = jnp.atleast_1d(x).at[along(dim, max(x.ndim, 1), index.ravel())].get(**_STRICT)
    return rows if x.ndim else rows.reshape(())


def _places(index: Array, dim: int) -> tuple[Array, ...]:
    """Those that `index` names along `dim`, at its own places along the other axes."""
    index = jnp.atleast_1d(index)
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


@lowers("gather")
def gather(x: Array, dim: int, index: Array) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    return jnp.atleast_1d(x).at[_places(index, dim)].get(**_STRICT).reshape(index.shape)


def _scatter(x: Array, dim: int, index: Array, source: Any, how: str) -> Array:
    if not index.size:
        return x
    if x.dtype == bool:
        how = {"add": "max", "multiply": "min"}.get(how, how)
    source = cast(source, x.dtype)
    source = source[tuple(map(slice, jnp.atleast_1d(index).shape))] if source.ndim else source
    write = getattr(jnp.atleast_1d(x).at[_places(index, dim)], how)
    return write(source, **_STRICT).reshape(x.shape)


lowers("scatter.src scatter.value")(lambda x, dim, index, new: _scatter(x, dim, index, new, "set"))
lowers("scatter_add")(lambda x, dim, index, new: _scatter(x, dim, index, new, "add"))


@lowers("scatter_reduce.two")
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, how: str, *, include_self: bool
) -> Array:
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[how]
    if not include_self:
        low, high = limits(x.dtype)
        neutral = {"add": 0, "multiply": 1, "max": low, "min": high}[method]
        x = _scatter(x, dim, index, neutral, "set")
    total = (
        _product(x, dim, index, source)
        if how == "prod"
        else _scatter(x, dim, index, source, method)
    )
    if how != "mean":
        return total
    counts = _scatter(jnp.full_like(x, include_self), dim, index, 1, "add").clip(1)
    return total / counts if jnp.issubdtype(x.dtype, jnp.inexact) else total // counts


def _product(x: Array, dim: int, index: Array, source: Array) -> Array:
    """One slice at a time, as JAX has no derivative for a product whose indices repeat."""
    if not index.size or x.dtype == bool:
        return _scatter(x, dim, index, source, "multiply")
    if not x.ndim:
        return x * source.ravel()[: index.size].prod()
    index = jnp.atleast_1d(index)
    source = jnp.atleast_1d(source)[tuple(map(slice, index.shape))]

    def multiply(x: Array, slices: Any) -> tuple[Array, None]:
        own, factor = (jnp.expand_dims(part, dim) for part in slices)
        return x.at[_places(own, dim)].multiply(factor, unique_indices=True, **_STRICT), None

    return lax.scan(multiply, x, [jnp.moveaxis(part, dim, 0) for part in (index, source)])[0]


@lowers("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    turns = jnp.where(mask, jnp.cumsum(mask).reshape(mask.shape) - 1, 0)
    return jnp.where(mask, source.ravel().at[turns].get(mode="fill"), x) if source.size else x


@lowers("embedding")
def embedding(table: Array, ids: Array, padding: int, by_frequency: bool, *_: Any) -> Array:
    rows = table.at[ids].get(**_STRICT)
    if padding < 0 and not by_frequency:
        return rows
    share = jnp.where(ids == padding, 0.0, 1.0)
    if by_frequency:
        share /= jnp.bincount(ids.ravel(), length=len(table))[ids]
    fixed = lax.stop_gradient(rows)
    return fixed + (rows - fixed) * share[..., None].astype(rows.dtype)


@lowers("embedding_dense_backward")
def embedding_backward(gradient: Array, ids: Array, count: int, *options: Any) -> Array:
    table = jnp.zeros((count, gradient.shape[-1]), gradient.dtype)
    return jax.vjp(lambda table: embedding(table, ids, *options), table)[1](gradient)[0]


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Array | None,
    has_end: bool,
    padding: int,
) -> tuple[Any, ...]:
    """The other three results serve only torch's own backward pass."""
    count, rows = len(offsets) - has_end, embedding(table, ids, -1, by_frequency)
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), side="right") - 1
    bags = jnp.where(ids == padding, count, bags)
    sizes = jnp.bincount(bags, length=count + 1)[:count, None]
    if mode == 2:
        return jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0), None, None, None
    total = jax.ops.segment_sum(rows if factors is None else rows * factors[:, None], bags, count)
    return total / sizes.clip(1) if mode == 1 else total, None, None, None
