"""What every cached operation of one step needs to know, worked out once from the positions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcache.kv.cache import layers_of
from jaxcache.kv.masks import first_of


class Step(NamedTuple):
    """The positions of one step's tokens, and what follows from them. `kv.step` makes one.

    Each field is `[batch]`, unless it says otherwise. The last four are None without pages.
    """

    positions: jax.Array  # [batch, tokens], -1 for padding
    counts: jax.Array  # of real tokens: one to decode, more to prefill, none for an idle row
    starts: jax.Array  # the first real position
    lengths: jax.Array  # one past the last; like `starts`, 0 for an idle row
    state_slots: jax.Array  # the row of the cache that is updated; -1 for an idle row
    page_tables: Any = None  # [batch, pages of a row], -1 where there is none yet
    last_page_lengths: Any = None  # the filled slots of the page that holds the last token
    pages: Any = None  # [batch, tokens]: where each token goes; -1 for nowhere
    offsets: Any = None  # [batch, tokens]: and its slot in that page

    @property
    def is_unbroken(self) -> jax.Array:
        """Whether each row's positions are a run with no gaps."""
        is_real = self.positions >= 0
        run = self.starts[:, None] + jnp.cumsum(is_real, axis=1) - 1
        return (~is_real | (self.positions == run)).all(axis=1)


def step(positions: Any, cache: Any = None, state_slots: Any = None) -> Step:
    """The `Step` that `attend`, `convolve` and `recur` take in place of `positions`.

    They work it out themselves otherwise. The paged layers of `cache` share one table.

    >>> found = step([[-1, -1, 7], [0, 1, 2]])  # one row decodes, and one starts
    >>> found.starts.tolist(), found.lengths.tolist()
    ([7, 0], [8, 3])
    """
    if isinstance(positions, Step):
        is_complete = positions.pages is not None or not _paged(cache)
        return positions if is_complete else step(positions.positions, cache)
    positions = jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, not {positions.dtype}")
    if positions.ndim != 2 or positions.shape[1] == 0:
        raise ValueError(f"positions must be [batch, tokens], with tokens, not {positions.shape}")
    positions = jnp.maximum(positions.astype(jnp.int32), -1)
    counts, lengths = (positions >= 0).sum(axis=1, dtype=jnp.int32), positions.max(axis=1) + 1
    rows = jnp.arange(positions.shape[0], dtype=jnp.int32)
    slots = jnp.where(counts > 0, rows if state_slots is None else state_slots, -1)
    found = Step(positions, counts, first_of(positions), lengths, slots)
    if not (layers := _paged(cache)):
        return found
    if len({(layer.page_size, layer.pages, layer.table.shape[-2:]) for layer in layers}) > 1:
        raise ValueError("the paged layers of one cache must be of one kind and size")
    table, size = layers[0].table, layers[0].page_size
    table = table[(0,) * (table.ndim - 2)]  # of layers that are stacked for a scan
    pages = table.at[rows[:, None], positions // size].get(
        mode="fill", fill_value=-1, wrap_negative_indices=False
    )
    last = jnp.where(lengths > 0, (lengths - 1) % size + 1, 0)
    return found._replace(
        page_tables=table, last_page_lengths=last, pages=pages, offsets=positions % size
    )


def last_token(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Of `x`, `[batch, tokens, ...]`, only each row's last real token."""
    if x.shape[1] == 1:
        return x
    return jnp.take_along_axis(x, jnp.expand_dims(positions.argmax(axis=1), range(1, x.ndim)), 1)


def _paged(cache: Any) -> list[Any]:
    return [layer for layer in layers_of(cache) if layer.is_paged]
