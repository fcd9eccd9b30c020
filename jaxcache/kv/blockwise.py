"""Softmax attention over blocks of keys, so that no tokens × slots matrix is ever whole."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv.codecs import Codec
from jaxcache.kv.layer import STATIC, pytree
from jaxcache.kv.masks import Mask, visible
from jaxcache.kv.products import product
from jaxcache.kv.sources import Source

# The score of a hidden key. It is finite so that a query that sees nothing gives no NaN.
_HIDDEN = -1e30

_CPU_BLOCK = 256
_CPU_ROWS = 384
_FEW_ROWS = 8
_ACCELERATOR_SCORES = 1 << 19  # per row and head, in one block
# A GPU waits for its host at each round of a loop whose length is data, for about as long as it
# takes to read this much.
_ACCELERATOR_BYTES = 32 << 20


class _Sums(NamedTuple):
    """A softmax part-way: both sums are of exp(score - top). All are [batch, kv_heads, rows, *]."""

    top: jax.Array
    weight: jax.Array
    value: jax.Array


@pytree
class Attention:
    """Queries, and how they attend. Calling it with sources gives the output."""

    q: jax.Array  # [batch, tokens, heads, dim], rotated as the codec's keys are
    positions: jax.Array
    sequences: jax.Array | None  # if the keys are these same tokens, which sequence each is in
    mask: Mask
    scale: float = dataclasses.field(metadata=STATIC)
    soft_cap: float | None = dataclasses.field(metadata=STATIC)
    codec: Codec = dataclasses.field(metadata=STATIC)
    # Whether a key is its value, followed by what is stored as its key.
    is_latent: bool = dataclasses.field(metadata=STATIC)

    def __call__(self, *sources: Source) -> jax.Array:
        """`[batch, tokens, heads, value_dim]`, in fp32 or wider."""
        if all(source.bounds is None for source in sources):
            return _attend(self, sources, skips=False)
        return _attend_skipping(self, sources)

    def rows(self, index: jax.Array) -> "Attention":
        return dataclasses.replace(self, q=self.q[index], positions=self.positions[index])


@jax.custom_jvp
def _attend_skipping(attention: Attention, sources: tuple[Source, ...]) -> jax.Array:
    return _attend(attention, sources, skips=True)


@_attend_skipping.defjvp
def _without_skipping(primals: Any, tangents: Any) -> Any:
    """JAX cannot go backwards through a loop whose length is data."""
    return jax.jvp(functools.partial(_attend, skips=False), primals, tangents)


def _attend(attention: Attention, sources: tuple[Source, ...], *, skips: bool) -> jax.Array:
    batch, tokens, heads, dim = attention.q.shape
    first = jax.eval_shape(lambda: sources[0].block(0, sources[0].grain))
    shape = jax.eval_shape(attention.codec.decode, first[1]).shape
    kv_heads, value_dim = shape[1], shape[3 - sources[0].is_turned]
    group = heads // kv_heads
    # The heads that share a key head become more rows of one product, so keys are not repeated.
    rows = attention.q.reshape(batch, tokens, kv_heads, group, dim).transpose(0, 2, 3, 1, 4)
    rows = rows.reshape(batch, kv_heads, group * tokens, dim)
    positions = jnp.tile(attention.positions, (1, group))
    sequences = None if attention.sequences is None else jnp.tile(attention.sequences, (1, group))
    sweep = functools.partial(_Sweep, attention, rows, positions, sequences, value_dim, skips)
    out = lax.platform_dependent(
        cpu=lambda: sweep(is_on_cpu=True).over(sources),
        default=lambda: sweep(is_on_cpu=False).over(sources),
    )
    out = out.reshape(batch, kv_heads, group, tokens, value_dim).transpose(0, 3, 1, 2, 4)
    return out.reshape(batch, tokens, heads, value_dim)


@dataclasses.dataclass(frozen=True)
class _Sweep:
    """One pass of the queries over their keys, in the form that suits one platform."""

    attention: Attention
    rows: jax.Array  # the queries, as [batch, kv_heads, group * tokens, dim]
    positions: jax.Array  # [batch, group * tokens]
    sequences: jax.Array | None  # likewise
    value_dim: int
    skips: bool  # whether it reads only the blocks within a source's bounds
    is_on_cpu: bool

    @property
    def tokens(self) -> Any:
        return self.attention.q.shape[1]

    @property
    def group(self) -> int:
        return self.attention.q.shape[2] // self.rows.shape[1]

    @property
    def is_thin(self) -> bool:
        return self.is_on_cpu and self.tokens == 1 and self.group <= _FEW_ROWS

    @property
    def wide(self) -> Any:
        return jnp.promote_types(self.rows.dtype, jnp.float32)

    @property
    def is_in_parts(self) -> bool:
        """A part of the queries keeps its scores in the CPU's cache, and sees fewer blocks."""
        return self.is_on_cpu and isinstance(self.tokens, int) and self.tokens > 2 * _CPU_BLOCK

    def over(self, sources: tuple[Source, ...]) -> jax.Array:
        if not self.is_in_parts:
            return self._over(sources)
        count = -(-self.rows.shape[2] // _CPU_ROWS)

        def split(x: jax.Array, axis: int = 1, fill: int = -1) -> jax.Array:
            widths = [(0, -size % count * (i == axis)) for i, size in enumerate(x.shape)]
            shape = *x.shape[:axis], count, -1, *x.shape[axis + 1 :]
            return jnp.moveaxis(jnp.pad(x, widths, constant_values=fill).reshape(shape), axis, 0)

        parts = jax.tree.map(split, {"positions": self.positions, "sequences": self.sequences})
        parts["rows"] = split(self.rows, axis=2, fill=0)
        out = lax.map(lambda part: dataclasses.replace(self, **part)._over(sources), parts)
        return lax.collapse(jnp.moveaxis(out, 0, 2), 2, 4)[:, :, : self.rows.shape[2]]

    def _over(self, sources: tuple[Source, ...]) -> jax.Array:
        batch, kv_heads, _, dim = self.rows.shape
        slot_bytes = batch * kv_heads * (dim + self.value_dim) * self.attention.codec.dtype.itemsize
        column = jnp.zeros_like(self.rows[..., :1], self.wide)  # which is sharded as they are
        # The floor lies above _HIDDEN, so hidden keys weigh nothing even before any is seen.
        floor = column + _HIDDEN / 2
        sums = _Sums(floor, column, column + jnp.zeros(self.value_dim, self.wide))
        for source in sources:
            if not isinstance(source.slots, int):  # symbolic, so perhaps less than a block
                source, size = source.padded(_CPU_BLOCK), _CPU_BLOCK  # type: ignore[attr-defined]
            else:
                size = _block_size(source, self.tokens, slot_bytes, self.is_on_cpu)
            add = functools.partial(
                self._add_if_seen if self.is_in_parts else self._add_block, source, size
            )
            start, stop = source.bounds if self.skips and source.bounds else (0, source.slots)
            if size == source.slots:
                sums = add(0, sums)
            else:
                forgetful = jax.checkpoint(add, prevent_cse=False)
                sums = lax.fori_loop(start // size, -(-stop // size), forgetful, sums)
        return sums.value / jnp.where(sums.weight == 0, 1, sums.weight)

    def _add_if_seen(self, source: Source, size: int, number: Any, sums: _Sums) -> _Sums:
        is_seen = self._is_seen(source, size, number, source.block(number, size)[2]).any()
        return lax.cond(is_seen, lambda: self._add_block(source, size, number, sums), lambda: sums)

    def _add_block(self, source: Source, size: int, number: Any, sums: _Sums) -> _Sums:
        k, v, held = self._read(source, size, number)
        scores = self._scores(k, v, source.is_turned)
        scores = jnp.where(self._is_seen(source, size, number, held)[:, None], scores, _HIDDEN)
        top = lax.stop_gradient(jnp.maximum(sums.top, scores.max(axis=-1, keepdims=True)))
        weights, decay = jnp.exp(scores - top), jnp.exp(sums.top - top)
        new = _Sums(
            top,
            sums.weight * decay + weights.sum(axis=-1, keepdims=True),
            sums.value * decay + self._times(weights, v, transposed=source.is_turned),
        )
        return jax.tree.map(lambda x: x.astype(self.wide), new)

    def _read(self, source: Source, size: int, number: Any) -> tuple[Any, Any, jax.Array]:
        """A block, decoded."""
        codec, (k, v, held) = self.attention.codec, source.block(number, size)
        # An empty slot may hold anything, and zero times NaN is NaN.
        is_held = (held >= 0)[:, None, :, None]
        k, v = codec.decode(k), codec.decode(v)
        k = k if self.skips else jnp.where(is_held, k, 0)
        k, v = (x.astype(self.wide if self.is_thin else codec.dtype) for x in (k, v))
        return k, jnp.where(is_held.swapaxes(2, 3) if source.is_turned else is_held, v, 0), held

    def _scores(self, k: jax.Array, v: jax.Array, is_turned: bool) -> jax.Array:
        attention, rank = self.attention, self.value_dim * self.attention.is_latent
        scores = self._times(self.rows[..., rank:], k, transposed=True)
        if attention.is_latent:
            scores += self._times(self.rows[..., :rank], v, transposed=not is_turned)
        scores *= attention.scale
        if attention.soft_cap is not None:
            scores = attention.soft_cap * jnp.tanh(scores / attention.soft_cap)
        return scores

    def _is_seen(self, source: Source, size: int, number: Any, held: jax.Array) -> jax.Array:
        is_seen = visible(self.attention.mask, self.positions, held)
        if self.sequences is not None and (of_tokens := self.attention.sequences) is not None:
            of_slots = jnp.pad(of_tokens, ((0, 0), (0, source.slots - self.tokens)))
            # As with the keys, a last block that would overhang is moved back.
            of_keys = lax.dynamic_slice_in_dim(of_slots, number * size, size, axis=1)
            is_seen &= self.sequences[:, :, None] == of_keys[:, None]
        return is_seen

    def _times(self, x: jax.Array, y: jax.Array, *, transposed: bool) -> jax.Array:
        """`x @ y` for each row and head, or `x @ y.mT`."""
        if transposed and self.is_thin:  # One pass reads the cache in place, with no repacking.
            return (x.astype(y.dtype)[:, :, :, None] * y[:, :, None]).sum(axis=-1)
        return product("bhmk,bhnk->bhmn" if transposed else "bhmk,bhkn->bhmn", x, y)


def _block_size(source: Source, tokens: Any, slot_bytes: Any, is_on_cpu: bool) -> int:
    slots, size = source.slots, _CPU_BLOCK
    if is_on_cpu and source.bounds is not None:
        if tokens == 1 and isinstance(slot_bytes, int):  # Fewer rounds, while a block stays cached.
            size = max(size, min(slots // 16, (1 << 20) // slot_bytes) // size * size)
        if source.grain > 1 and isinstance(slot_bytes, int) and size * slot_bytes > 1 << 19:
            size //= 2  # Pages are first copied together, and the copy should stay cached too.
        # With two blocks or more there is a loop, which keeps XLA from fusing the making of the
        # queries into the product, where it would be repeated for every key.
        size = min(size, -(-slots // 2))
    elif not is_on_cpu and isinstance(tokens, int) and isinstance(slot_bytes, int):
        most = min(_ACCELERATOR_SCORES // tokens, _ACCELERATOR_BYTES // slot_bytes)
        size = max(most // 128 * 128, 128)
    return min(-(-size // source.grain) * source.grain, slots)
