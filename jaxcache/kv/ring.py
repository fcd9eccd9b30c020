"""The caches that keep only the latest keys, in a ring."""

import dataclasses
from typing import Any, Self, final

import jax
import jax.numpy as jnp

from jaxcache.kv import masks
from jaxcache.kv.blockwise import Attention
from jaxcache.kv.faults import CacheError, Fault, noted
from jaxcache.kv.full import RowLayer, row_fields
from jaxcache.kv.layer import STATIC, Kind, Sizes, check_sizes, pytree
from jaxcache.kv.sources import Rows
from jaxcache.kv.steps import Step


@final
@pytree
class RingLayer(RowLayer):
    """A layer of a `Sliding` or `Chunked` cache: position `p` lies in slot `p % capacity`."""

    floors: jax.Array  # [batch]: the positions below this have been overwritten
    made_for: masks.Mask = dataclasses.field(metadata=STATIC)
    max_length: int = dataclasses.field(metadata=STATIC)

    @property
    def is_sliding(self) -> bool:
        return True

    def cropped(self, lengths: jax.Array) -> Self:
        # What the last token saw or, where a chunk has just ended, nothing.
        is_chunked = isinstance(self.made_for, masks.Chunked)
        needed = self.made_for.earliest(lengths if is_chunked else lengths - 1)
        is_lost = (lengths < self.lengths) & (needed < jnp.minimum(self.floors, lengths))
        return RowLayer.cropped(self, lengths).replace(
            floors=jnp.minimum(self.floors, lengths),
            faults=noted(self.faults, Fault.ROLLBACK, is_lost),
        )

    def emptied(self, rows: jax.Array) -> Self:
        return RowLayer.emptied(self, rows).replace(floors=jnp.where(rows, 0, self.floors))

    def attend(self, attention: Attention, k: Any, v: Any, step: Step) -> tuple[jax.Array, Self]:
        mask, size = attention.mask, self.capacity
        if (mask.reach or 0) > (window := self.made_for.reach or 0):
            raise CacheError(
                f"the mask sees further than the {window} keys that this cache keeps: give it a "
                "sliding or chunked mask to match, or use kv.Full"
            )
        floors = jnp.maximum(self.floors, step.lengths - size)
        is_single = step.positions.shape[1] == 1
        if not is_single:
            # A chunk may overwrite keys that its first queries see, so it reads before it writes.
            older = jnp.where(self.positions < step.starts[:, None], self.positions, -1)
            old = self.source(older, self._filled())
            out = attention(old, Rows.of_tokens(k, v, step.positions))
        slots = jnp.where(step.positions >= floors[:, None], step.positions % size, -1)
        layer = self.written(k, v, step, slots).replace(floors=floors)
        if is_single:
            out = attention(layer.source(layer.positions, layer._filled()))

        lost = (floors if is_single else self.floors)[:, None]
        probes = lost - 1
        if not isinstance(mask, masks.Sliding | masks.Chunked):  # It may see any key, however old.
            earlier = jnp.minimum(jnp.arange(self.max_length), probes)
            probes = jnp.concatenate([probes, earlier], axis=1)
        misses = masks.visible(mask, step.positions, probes).any(axis=(1, 2))
        is_early = (step.counts > 0) & (step.starts < self.floors)
        faults = noted(self.faults, Fault.OUT_OF_ORDER, is_early)
        faults = noted(faults, Fault.EVICTED if size >= window else Fault.OVERFLOW, misses)
        return out, layer.replace(faults=faults)

    def _filled(self) -> tuple[jax.Array, jax.Array]:
        return jnp.int32(0), jnp.minimum(self.lengths.max(), self.capacity)


def _ring(sizes: Sizes, slots: int, mask: masks.Mask) -> RingLayer:
    fields = row_fields(sizes, min(slots, sizes.max_length))
    return RingLayer(
        **fields,
        floors=jnp.zeros(sizes.batch, jnp.int32),
        made_for=mask,
        max_length=sizes.max_length,
    )


@final
@dataclasses.dataclass(frozen=True)
class Sliding(Kind):
    """The kind of cache that keeps the last `window` keys, in a ring.

    It keeps `spare` more, so that `kv.crop` can take back as many tokens.
    """

    window: int
    spare: int = 0

    def __post_init__(self) -> None:
        check_sizes(1, window=self.window)
        check_sizes(0, spare=self.spare)

    def build(self, sizes: Sizes) -> RingLayer:
        return _ring(sizes, self.window + self.spare, masks.sliding(self.window))


@final
@dataclasses.dataclass(frozen=True)
class Chunked(Kind):
    """The kind of cache that keeps the keys of the current chunk of `size` positions, in a ring.

    With `spare`, `kv.crop` can reach back into the chunk before.
    """

    size: int
    spare: int = 0

    def __post_init__(self) -> None:
        check_sizes(1, size=self.size)
        check_sizes(0, spare=self.spare)

    def build(self, sizes: Sizes) -> RingLayer:
        return _ring(sizes, self.size + self.spare, masks.chunked(self.size))
