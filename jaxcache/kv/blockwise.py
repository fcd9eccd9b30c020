"""Softmax attention over blocks of keys, so that no tokens × slots matrix is ever whole."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv.codecs import Codec
from jaxcache.kv.layer import STATIC, pytree
from jaxcache.kv.masks import Mask, visible
from jaxcache.kv.products import product

# The score of a hidden key. It is finite so that a query that sees nothing gives no NaN.
_HIDDEN = -1e30

_CPU_BLOCK = 256
_FEW_ROWS = 8
_ACCELERATOR_SCORES = 1 << 19  # per row and head, in one block
# A GPU waits for its host at each round of a loop whose length is data, for about as long as it
# takes to read this much.
_ACCELERATOR_BYTES = 32 << 20


class Source(Protocol):
    """Keys and values, encoded, that can be read a block of slots at a time. It is a pytree."""

    @property
    def slots(self) -> Any: ...

    @property
    def grain(self) -> int:
        """A block's size is a multiple of this."""

    @property
    def bounds(self) -> tuple[jax.Array, jax.Array] | None:
        """The slots outside which nothing is seen, if that is worth knowing."""

    @property
    def is_turned(self) -> bool:
        """Whether its values have their slots last."""

    def block(self, number: Any, size: int) -> tuple[Any, Any, jax.Array]:
        """Keys and values as `[batch, heads, size, *]`, and their positions, -1 for none."""


@pytree
class Rows:
    """A `Source` in which each row's slots lie side by side."""

    keys: Any  # [batch, heads, slots, *]
    values: Any
    positions: jax.Array  # [batch, slots]
    bounds: tuple[jax.Array, jax.Array] | None = None
    is_turned: bool = dataclasses.field(default=False, metadata=STATIC)

    @classmethod
    def of_tokens(cls, k: Any, v: Any, positions: jax.Array) -> "Rows":
        """From `[batch, tokens, heads, *]`."""
        k, v = jax.tree.map(lambda x: x.swapaxes(1, 2), (k, v))
        return cls(k, v, positions)

    @property
    def slots(self) -> Any:
        return self.positions.shape[1]

    @property
    def grain(self) -> int:
        return 1

    def block(self, number: Any, size: int) -> tuple[Any, Any, jax.Array]:
        # The last block may overlap the one before: the slots that it repeats are hidden.
        first = jnp.minimum(number * size, self.slots - size)
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
        held = cut(self.positions, axis=1)
        if self.slots % size != 0:
            held = jnp.where(first + jnp.arange(size) >= number * size, held, -1)
        k = jax.tree.map(functools.partial(cut, axis=2), self.keys)
        return k, jax.tree.map(functools.partial(cut, axis=2 + self.is_turned), self.values), held

    def padded(self, count: int) -> "Rows":
        widths = (0, 0), (0, 0), (0, count), (0, 0)
        k, v = jax.tree.map(lambda x: jnp.pad(x, widths), (self.keys, self.values))
        return Rows(k, v, jnp.pad(self.positions, ((0, 0), (0, count)), constant_values=-1))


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
    queries = jnp.tile(attention.positions, (1, group))
    wide = jnp.promote_types(rows.dtype, jnp.float32)

    def add_block(source: Source, size: int, is_on_cpu: bool, number: Any, sums: _Sums) -> _Sums:
        k, v, held = source.block(number, size)
        # An empty slot may hold anything, and zero times NaN is NaN.
        is_held = (held >= 0)[:, None, :, None]
        k, v = attention.codec.decode(k), attention.codec.decode(v)
        k = k if skips else jnp.where(is_held, k, 0)
        is_thin = is_on_cpu and tokens == 1 and group <= _FEW_ROWS
        k, v = (x.astype(wide if is_thin else attention.codec.dtype) for x in (k, v))
        v = jnp.where(is_held.swapaxes(2, 3) if source.is_turned else is_held, v, 0)
        times = functools.partial(_times, is_thin=is_thin)
        scores = times(rows[..., value_dim * attention.is_latent :], k, transposed=True)
        if attention.is_latent:
            scores += times(rows[..., :value_dim], v, transposed=not source.is_turned)
        scores *= attention.scale
        if attention.soft_cap is not None:
            scores = attention.soft_cap * jnp.tanh(scores / attention.soft_cap)
        is_seen = visible(attention.mask, queries, held)
        if (sequences := attention.sequences) is not None:
            spare = (0, 0), (0, source.slots - tokens)
            of_keys = Rows((), (), jnp.pad(sequences, spare)).block(number, size)[2]
            is_seen &= jnp.tile(sequences, (1, group))[:, :, None] == of_keys[:, None]
        scores = jnp.where(is_seen[:, None], scores, _HIDDEN)
        top = lax.stop_gradient(jnp.maximum(sums.top, scores.max(axis=-1, keepdims=True)))
        weights, decay = jnp.exp(scores - top), jnp.exp(sums.top - top)
        new = _Sums(
            top,
            sums.weight * decay + weights.sum(axis=-1, keepdims=True),
            sums.value * decay + times(weights, v, transposed=source.is_turned),
        )
        return jax.tree.map(lambda x: x.astype(wide), new)

    def sweep(is_on_cpu: bool) -> jax.Array:
        column = jnp.zeros((*rows.shape[:3], 1), wide)
        # The floor lies above _HIDDEN, so hidden keys weigh nothing even before any is seen.
        sums = _Sums(column + _HIDDEN / 2, column, jnp.zeros((*rows.shape[:3], value_dim), wide))
        for source in sources:
            if not isinstance(source.slots, int):  # symbolic, so perhaps less than a block
                source, size = source.padded(_CPU_BLOCK), _CPU_BLOCK  # type: ignore[attr-defined]
            else:
                slot_bytes = batch * kv_heads * (dim + value_dim) * attention.codec.dtype.itemsize
                size = _block_size(source, tokens, slot_bytes, is_on_cpu)
            add = functools.partial(add_block, source, size, is_on_cpu)
            start, stop = source.bounds if skips and source.bounds else (0, source.slots)
            if size == source.slots:
                sums = add(0, sums)
            else:
                forgetful = jax.checkpoint(add, prevent_cse=False)
                sums = lax.fori_loop(start // size, -(-stop // size), forgetful, sums)
        return sums.value / jnp.where(sums.weight == 0, 1, sums.weight)

    out = lax.platform_dependent(cpu=lambda: sweep(True), default=lambda: sweep(False))
    out = out.reshape(batch, kv_heads, group, tokens, value_dim).transpose(0, 3, 1, 2, 4)
    return out.reshape(batch, tokens, heads, value_dim)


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


def _times(x: jax.Array, y: jax.Array, *, transposed: bool, is_thin: bool) -> jax.Array:
    """`x @ y` for each row and head, or `x @ y.mT`."""
    if transposed and is_thin:  # One pass reads the cache where it lies, with no repacking.
        return (x.astype(y.dtype)[:, :, :, None] * y[:, :, None]).sum(axis=-1)
    return product("bhmk,bhnk->bhmn" if transposed else "bhmk,bhkn->bhmn", x, y)
