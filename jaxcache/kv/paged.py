"""The cache whose rows take pages from one pool."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv import kernels, masks, pages
from jaxcache.kv.blockwise import Attention
from jaxcache.kv.faults import CacheError, Fault, noted
from jaxcache.kv.full import seen_range
from jaxcache.kv.layer import (
    DROP,
    STATIC,
    AttentionLayer,
    Kind,
    Sizes,
    check_sizes,
    on_device,
    pytree,
)
from jaxcache.kv.steps import Step

_ROWS_TOGETHER = 4


@final
@pytree
class PagedLayer(AttentionLayer):
    """A layer of a `Paged` cache: a pool of pages, and a table of those that each row has.

    Keys and values are `[kv_heads, pages, page_size, *]`, as JAX's paged kernels take them.
    """

    table: jax.Array  # [batch, pages of a row], -1 where there is none yet
    shared_lengths: jax.Array  # [batch]: other rows read these positions too
    # Whether the pool grows with the batch.
    fits_every_row: bool = dataclasses.field(metadata=STATIC)

    @property
    def is_paged(self) -> bool:
        return True

    @property
    def pages(self) -> int:
        return jax.tree.leaves(self.keys)[0].shape[-3]

    @property
    def page_size(self) -> int:
        return jax.tree.leaves(self.keys)[0].shape[-2]

    @property
    def capacity(self) -> int:
        return min(self.table.shape[-1], self.pages) * self.page_size

    def reserved(self, tokens: Any) -> Self:
        sizes = {"pages": self.pages, "size": self.page_size}
        table, short = pages.assigned(self.table, self.lengths + tokens, **sizes)
        if not isinstance(short, jax.core.Tracer) and short:
            raise CacheError(f"the pool has {self.pages} pages, and needs {short} more")
        return self.replace(table=table)

    def cropped(self, lengths: jax.Array) -> Self:
        return self.replace(lengths=lengths)._unshared()

    def emptied(self, rows: jax.Array) -> Self:
        return self._started_again(rows).replace(
            table=jnp.where(rows[:, None], -1, self.table),
            shared_lengths=jnp.where(rows, 0, self.shared_lengths),
        )

    def taken(self, rows: jax.Array) -> Self:
        table, lengths = (x.at[rows].get(mode="clip") for x in (self.table, self.lengths))
        layer = self.replace(table=table, lengths=lengths, faults=self._taken_faults(rows))
        if self.fits_every_row and table.size > self.pages:
            widths = (0, 0), (0, table.size - self.pages), (0, 0), (0, 0)
            layer = layer.with_entries(lambda x: jnp.pad(on_device(x), widths))
        return layer._unshared()

    def _unshared(self) -> Self:
        found = pages.unshared(self.table, self.lengths, pages=self.pages, size=self.page_size)

        def copy(pool: jax.Array) -> jax.Array:
            pool = on_device(pool)
            return pool.at[:, found.targets].set(pool[:, found.sources], **DROP)

        needs_no_copy = not isinstance(found.sources, jax.core.Tracer) and found.sources.max() < 0
        return (self if needs_no_copy else self.with_entries(copy)).replace(
            table=found.table,
            shared_lengths=found.shared_lengths,
            faults=noted(self.faults, Fault.NO_PAGE, (found.sources >= 0) & (found.targets < 0)),
        )

    def attend(self, attention: Attention, k: Any, v: Any, step: Step) -> tuple[jax.Array, Self]:
        strays = (step.starts > self.lengths) | (step.starts < self.shared_lengths)
        strays = (step.counts > 0) & (strays | ~step.is_unbroken)
        faults = noted(self.faults, Fault.OVERFLOW, step.lengths > self.capacity)
        faults = noted(
            faults, Fault.NO_PAGE, ((step.positions >= 0) & (step.pages < 0)).any(axis=1)
        )
        faults = noted(faults, Fault.OUT_OF_ORDER, strays)
        # A faulty row must not write, for its pages may be another's too.
        targets, offsets = jnp.where(faults[:, None] == 0, step.pages, -1), step.offsets
        if has_kernel := kernels.reads_pages(attention, self.keys, self.values):
            # It weighs the rest of the page by zero, so what an earlier text left there is erased.
            later = jnp.arange(self.page_size)
            is_written = (later == 0) | (step.positions + later >= self.lengths[:, None])
            targets, offsets = jnp.where(is_written, targets, -1), offsets + later
            k, v = (jnp.pad(x, ((0, 0), (0, self.page_size - 1), (0, 0), (0, 0))) for x in (k, v))

        def write(pool: jax.Array, new: jax.Array) -> jax.Array:
            return pool.at[:, targets, offsets].set(jnp.moveaxis(new, 2, 0), **DROP)

        lengths = jnp.maximum(self.lengths, step.lengths)
        layer = self.with_entries(write, (k, v)).replace(lengths=lengths, faults=faults)
        blockwise = functools.partial(_attend, attention, layer, step.page_tables)
        if not has_kernel:
            return blockwise(), layer
        return kernels.paged(attention, layer.keys, layer.values, step, blockwise), layer


def _attend(attention: Attention, layer: PagedLayer, table: jax.Array) -> jax.Array:
    def attend_rows(attention: Attention, table: jax.Array, lengths: jax.Array) -> jax.Array:
        bounds = seen_range(attention, lengths, table.shape[1] * layer.page_size)
        return attention(_Pages(layer.keys, layer.values, table, lengths, bounds))

    def by_length() -> jax.Array:
        """Rows of like length go together, so that short ones read less than the longest."""
        order = jnp.argsort(attention.positions.max(axis=1))
        outs = lax.map(
            lambda rows: attend_rows(attention.rows(rows), table[rows], layer.lengths[rows]),
            order.reshape(-1, _ROWS_TOGETHER),
        )
        return outs.reshape(-1, *outs.shape[2:])[jnp.argsort(order)]

    together = functools.partial(attend_rows, attention, table, layer.lengths)
    # Any other mask may hold something for each row.
    is_alike = attention.mask == masks.causal or isinstance(
        attention.mask, masks.Sliding | masks.Chunked
    )
    if not is_alike or table.shape[0] == _ROWS_TOGETHER or table.shape[0] % _ROWS_TOGETHER != 0:
        return together()
    return lax.platform_dependent(cpu=by_length, default=together)


class _Pages(NamedTuple):
    """A `Source` for blockwise attention."""

    keys: Any
    values: Any
    table: jax.Array
    lengths: jax.Array
    bounds: tuple[jax.Array, jax.Array]

    @property
    def is_turned(self) -> bool:
        return False

    @property
    def grain(self) -> int:
        return jax.tree.leaves(self.keys)[0].shape[2]

    @property
    def slots(self) -> int:
        return self.table.shape[1] * self.grain

    def block(self, number: Any, size: int) -> tuple[Any, Any, jax.Array]:
        count = size // self.grain
        table = self.table.at[:, number * count + jnp.arange(count)].get(mode="clip")

        def gather(pool: jax.Array) -> jax.Array:
            heads = jnp.arange(len(pool))[:, None]
            found = pool.at[heads, table[:, None]].get(mode="clip", wrap_negative_indices=False)
            return found.reshape(len(table), len(pool), size, pool.shape[-1])

        positions = number * size + jnp.arange(size)
        k, v = jax.tree.map(gather, (self.keys, self.values))
        return k, v, jnp.where(positions < self.lengths[:, None], positions, -1)


@final
@dataclasses.dataclass(frozen=True)
class Paged(Kind):
    """The kind of cache whose rows share a pool of `pages`, which `kv.reserve` hands out.

    With None, there are enough for every row to be full at once.
    """

    page_size: int = 16
    pages: int | None = None

    def __post_init__(self) -> None:
        check_sizes(1, page_size=self.page_size, pages=1 if self.pages is None else self.pages)

    def build(self, sizes: Sizes) -> PagedLayer:
        table = jnp.full((sizes.batch, -(-sizes.max_length // self.page_size)), -1, jnp.int32)
        return PagedLayer(
            **sizes.fields(sizes.heads, self.pages or table.size, self.page_size),
            table=table,
            shared_lengths=jnp.zeros(sizes.batch, jnp.int32),
            fits_every_row=self.pages is None,
        )
