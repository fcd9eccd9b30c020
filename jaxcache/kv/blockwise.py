"""Softmax attention over blocks of keys, so that no tokens × slots matrix is ever whole."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv import bits
from jaxcache.kv.masks import Mask

# The score of a hidden key. It is finite so that a query that sees nothing gives no NaN.
_HIDDEN = -1e30

_CPU_BLOCK = 256
_ACCELERATOR_SCORES = 1 << 19  # per row and head, in one block

Product = Callable[[jax.Array, jax.Array], jax.Array]


class Keys(NamedTuple):
    """What is attended to."""

    keys: jax.Array  # [batch, kv_heads, slots, dim]
    values: jax.Array  # [batch, kv_heads, dim, slots]
    positions: jax.Array  # [batch, slots]
    dtype: Any  # of the keys and values once decoded
    cached: bool  # whether the last slots are likely to be empty


class _Sums(NamedTuple):
    """A softmax part-way: both sums are of exp(score - top). All are [batch, kv_heads, rows, *]."""

    top: jax.Array
    weight: jax.Array
    value: jax.Array


def attention(
    q: jax.Array, positions: jax.Array, keys: Keys, mask: Mask, scale: float, soft_cap: float | None
) -> jax.Array:
    batch, tokens, heads, dim = q.shape
    _, kv_heads, slots, _ = keys.keys.shape
    group = heads // kv_heads
    # The heads that share a key head become more rows of one product, so keys are not repeated.
    rows = q.reshape(batch, tokens, kv_heads, group, dim).transpose(0, 2, 3, 1, 4)
    rows = rows.reshape(batch, kv_heads, group * tokens, dim)
    queries = jnp.tile(positions, (1, group))[:, None, :, None]

    def visible(query: jax.Array, key: jax.Array) -> jax.Array:
        return mask(query, key) & (query >= 0) & (key >= 0)

    def add_block(i: Any, sums: _Sums, *, size: int, product: Product) -> _Sums:
        # The last block may overlap the one before: the slots that it repeats are hidden.
        first = jnp.minimum(i * size, slots - size)
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
        held = cut(keys.positions, axis=1)
        if slots % size:
            held = jnp.where(first + jnp.arange(size) >= i * size, held, -1)
        held = held[:, None, None, :]
        k = cut(keys.keys, axis=2)
        # An empty slot may hold anything, and zero times NaN is NaN.
        v = jnp.where(held >= 0, cut(keys.values, axis=3), 0)
        scores = product(rows, bits.decode(k, keys.dtype)) * scale
        if soft_cap is not None:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(visible(queries, held), scores, _HIDDEN)
        top = lax.stop_gradient(jnp.maximum(sums.top, scores.max(axis=-1, keepdims=True)))
        weights, decay = jnp.exp(scores - top), jnp.exp(sums.top - top)
        return _Sums(
            top,
            sums.weight * decay + weights.sum(axis=-1, keepdims=True),
            sums.value * decay + product(weights, bits.decode(v, keys.dtype)),
        )

    def sweep(size: int, product: Product, *, skip_unseen: bool) -> jax.Array:
        size = min(size, slots)
        step = functools.partial(add_block, size=size, product=product)
        column = jnp.zeros((*rows.shape[:3], 1), jnp.promote_types(q.dtype, jnp.float32))
        # The floor lies above _HIDDEN, so hidden keys weigh nothing even before any is seen.
        sums = _Sums(column + _HIDDEN / 2, column, jnp.zeros(rows.shape, column.dtype))
        if size == slots:
            sums = step(0, sums)
        else:
            end: Any = slots
            if skip_unseen:
                seen = visible(positions[:, :, None], keys.positions[:, None, :])
                end = jnp.where(seen, jnp.arange(1, slots + 1), 0).max()
            sums = lax.fori_loop(0, -(-end // size), jax.checkpoint(step, prevent_cse=False), sums)
        return (sums.value / jnp.where(sums.weight == 0, 1, sums.weight)).astype(q.dtype)

    # With two blocks or more there is a loop, which keeps XLA from fusing the making of the queries
    # into the product, where it would be repeated for every key.
    cpu_block = min(_CPU_BLOCK, -(-slots // 2)) if keys.cached else _CPU_BLOCK
    out = lax.platform_dependent(
        cpu=lambda: sweep(cpu_block, _fused if tokens == 1 else _dot, skip_unseen=keys.cached),
        # A loop whose length is data makes an accelerator wait for its host at every round.
        default=lambda: sweep(max(_ACCELERATOR_SCORES // tokens, 128), _dot, skip_unseen=False),
    )
    out = out.reshape(batch, kv_heads, group, tokens, dim).transpose(0, 3, 1, 2, 4)
    return out.reshape(q.shape)


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    wide = jnp.promote_types(y.dtype, jnp.float32)
    precision = lax.Precision.HIGHEST if y.dtype == wide else None
    return jnp.einsum(
        "bhmk,bhnk->bhmn", x.astype(y.dtype), y, precision=precision, preferred_element_type=wide
    )


def _fused(x: jax.Array, y: jax.Array) -> jax.Array:
    """`_dot` for a few rows: one pass that reads the cache where it lies, with no repacking."""
    wide = jnp.promote_types(y.dtype, jnp.float32)
    return (x.astype(wide)[:, :, :, None] * y.astype(wide)[:, :, None]).sum(axis=-1)
