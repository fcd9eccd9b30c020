"""Operations on a whole cache, which is any pytree of layers, on the device or the host.

All work under jit too, where a fault is recorded instead of raised and nothing can grow.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache.kv.faults import CacheError, Fault, noted
from jaxcache.kv.layer import AttentionLayer, Layer, check_sizes, is_on_host, on_device


@jax.tree_util.register_pytree_with_keys_class
class Layers(tuple[Any, ...]):
    """A tuple of layers, or of tuples of them, that answers for all as `kv.capacity` does."""

    @property
    def capacity(self) -> int:
        return capacity(self)

    @property
    def is_static(self) -> bool:
        return is_static(self)

    @property
    def is_sliding(self) -> bool:
        return is_sliding(self)

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return [(jax.tree_util.SequenceKey(i), layer) for i, layer in enumerate(self)], None

    def tree_flatten(self) -> tuple[Any, None]:
        return tuple(self), None

    @classmethod
    def tree_unflatten(cls, _: None, layers: Any) -> "Layers":
        return cls(layers)


def capacity(cache: Any) -> int:
    """The most slots that a row has now in any layer. An encoder's keys do not count."""
    return max((layer.capacity for layer in _answering(cache)), default=0)


def is_static(cache: Any) -> bool:
    """Whether no layer will ever change its shape."""
    return all(layer.is_static for layer in _answering(cache))


def is_sliding(cache: Any) -> bool:
    """Whether any layer drops old keys."""
    return any(layer.is_sliding for layer in _answering(cache))


def check(cache: Any) -> None:
    """Raises `CacheError` for the first fault. Under jit, a fault only gives its row NaN."""
    for path, layer in jax.tree.leaves_with_path(cache, is_leaf=is_layer):
        if is_layer(layer) and (faults := np.asarray(layer.faults)).any():
            rows = np.unique(np.nonzero(faults == (first := faults[faults != 0][0]))[-1]).tolist()
            cause = Fault(first).explain(layer.capacity)
            raise CacheError(f"rows {rows} of cache{jax.tree_util.keystr(path)} {cause}")


def reserve(cache: Any, tokens: Any) -> Any:
    """`cache`, with room for so many more `tokens`: in each row, or `[batch]` for each.

    A growing layer doubles, and a paged one takes pages. The others have all that they can.
    """

    def make_room(layer: Any) -> Layer:
        if layer.is_paged:
            return layer.reserved(jnp.asarray(tokens))
        if _is_traced(lengths := layer.lengths + jnp.asarray(tokens)):
            return layer
        return layer.grown(int(lengths.max()))

    return _change(cache, make_room, lambda x: x.is_paged or not x.is_static)


def grown(cache: Any, length: int) -> Any:
    """`cache`, with `length` slots in its growing layers. It reads no array, and can be traced."""
    return _change(cache, lambda layer: layer.grown(length), lambda layer: not layer.is_static)


def reorder(cache: Any, rows: Any) -> Any:
    """A cache of these `rows`, in this order, as beam search needs. A row may come twice."""
    rows = jnp.asarray(rows)
    if rows.ndim != 1 or not rows.size or not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(
            f"rows must be one or more row numbers, not {rows.dtype}{list(rows.shape)}"
        )
    return _checked(cache, _change(cache, lambda layer: layer.taken(rows)), rows)


def select(cache: Any, rows: Any) -> Any:
    """A cache of these `rows`: row numbers, as for `reorder`, or a boolean for each row."""
    if jnp.asarray(rows).dtype != bool:
        return reorder(cache, rows)
    with jax.ensure_compile_time_eval():
        numbers = np.flatnonzero(_chosen(rows, _batch(cache)))
    return reorder(cache, numbers)


def repeat(cache: Any, count: int) -> Any:
    """`cache` with each row `count` times, side by side. Full pages are shared, not copied."""
    check_sizes(1, count=count)
    return reorder(cache, np.repeat(np.arange(_batch(cache)), count))


def crop(cache: Any, length: Any) -> Any:
    """`cache` without the positions from `length` on, which may be `[batch]`.

    A negative `int` takes back so many tokens.
    """
    back = -length if isinstance(length, int) and length < 0 else 0
    length = jnp.asarray(length)
    if length.shape not in ((), (_batch(cache),)) or not jnp.issubdtype(length.dtype, jnp.integer):
        raise ValueError(f"length must be an integer, or one for each of {_batch(cache)} rows")

    def shorten(layer: Layer) -> Layer:
        wanted = layer.lengths - back if back else length
        cropped = layer.cropped(wanted.clip(0, layer.lengths).astype(jnp.int32))
        return cropped.replace(
            faults=noted(cropped.faults, Fault.NEGATIVE, (length < 0) & (not back))
        )

    return _checked(cache, _change(cache, shorten), slice(None))


def reset(cache: Any, rows: Any = None) -> Any:
    """`cache` with these `rows` empty, and free of faults: numbers, booleans, or None for all."""
    return _change(cache, lambda layer: layer.emptied(_chosen(rows, len(layer.lengths))))


def with_faults_shown(outputs: Any, layer: Layer) -> Any:
    """Raises if it can. Otherwise, gives NaN for the rows at fault."""
    if not _is_traced(layer.faults):
        check(layer)
        return outputs
    return jax.tree.map(
        lambda x: jnp.where(layer.faults.reshape(-1, *[1] * (x.ndim - 1)) != 0, jnp.nan, x), outputs
    )


def is_layer(node: Any) -> bool:
    return isinstance(node, Layer)


def layers_of(cache: Any) -> list[Any]:
    return list(filter(is_layer, jax.tree.leaves(cache, is_leaf=is_layer)))


def _answering(cache: Any) -> list[Layer]:
    layers = layers_of(cache)
    attention = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    return [x for x in attention if not x.is_cross] or layers


def _batch(cache: Any) -> int:
    return next((layer.lengths.shape[-1] for layer in layers_of(cache)), 1)


def _is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def _chosen(rows: Any, batch: int) -> jax.Array:
    if rows is None:
        return jnp.ones(batch, bool)
    if (rows := jnp.asarray(rows)).dtype == bool:
        if rows.shape != (batch,):
            raise ValueError(f"rows has shape {rows.shape}, and the cache has {batch} rows")
        return rows
    if not _is_traced(rows) and ((rows < -batch) | (rows >= batch)).any():
        raise CacheError(f"rows {rows.tolist()} are not all among the cache's {batch}")
    return jnp.zeros(batch, bool).at[rows.astype(jnp.int32)].set(True, mode="drop")


def _change(
    cache: Any, fn: Callable[[Any], Layer], wanted: Callable[[Any], bool] | None = None
) -> Any:
    """Each layer after `fn`, in the memory that it was in. `fn` fetches keys if it needs them."""

    def change(path: Any, layer: Any) -> Any:
        if not is_layer(layer) and wanted is None:
            raise TypeError(f"cache{jax.tree_util.keystr(path)} is not a layer of a cache")
        if not is_layer(layer) or (wanted is not None and not wanted(layer)):
            return layer
        names = (x.name for x in dataclasses.fields(layer) if not x.metadata.get("static"))
        small = {x: on_device(getattr(layer, x)) for x in names if x not in ("keys", "values")}
        each = fn
        for _ in layer.lengths.shape[:-1]:  # Layers that are stacked for a scan.
            each = jax.vmap(each)
        return jax.tree.map(_where_it_was, layer, each(layer.replace(**small)))

    return jax.tree.map_with_path(change, cache, is_leaf=is_layer)


def _where_it_was(old: Any, new: Any) -> Any:
    if new is old or not is_on_host(old):
        return new
    return jax.device_put(new, new.sharding.with_memory_kind(old.sharding.memory_kind))


def _checked(old: Any, new: Any, rows: Any) -> Any:
    """Raises for a fault that is in `new`, and was not in those `rows` of `old`."""

    def only_new(before: Layer, after: Layer) -> Layer:
        earlier = on_device(before.faults).at[..., rows].get(mode="fill", fill_value=0)
        return after.replace(faults=np.where(earlier, 0, after.faults))

    if not any(_is_traced(layer.faults) for layer in layers_of(new)):
        check(jax.tree.map(only_new, old, new, is_leaf=is_layer))
    return new
