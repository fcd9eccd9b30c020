"""The cache that keeps every token."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxcache.kv import bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FullLayer:
    """One layer's keys and values. The token at position `p` lies in slot `p`.

    Each is laid out so that its product in a decoding step sums along the last axis.
    """

    keys: jax.Array  # [batch, kv_heads, slots, head_dim], see `bits`
    values: jax.Array  # [batch, kv_heads, head_dim, slots], see `bits`
    positions: jax.Array  # [batch, slots], -1 where empty
    overflowed: jax.Array  # [batch]: a token did not fit
    dtype: Any = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return self.positions.shape[1]

    def write(self, k: jax.Array, v: jax.Array, positions: jax.Array) -> Self:
        """The layer with `k` and `v`, `[batch, tokens, kv_heads, head_dim]`, at `positions`."""
        batch, heads, _, dim = self.keys.shape
        if (k.shape[0], *k.shape[2:]) != (batch, heads, dim):
            raise ValueError(
                f"keys of shape {k.shape} do not suit a cache of batch={batch}, "
                f"kv_heads={heads}, head_dim={dim}"
            )
        rows = jnp.arange(batch)[:, None]

        def put(array: jax.Array, new: jax.Array, *between: slice) -> jax.Array:
            # Padding, at -1, and tokens past the end are both out of range.
            slots = array.at[rows, *between, positions]
            return slots.set(new, mode="drop", wrap_negative_indices=False)

        k, v = (bits.encode(x.astype(self.dtype), self.keys.dtype) for x in (k, v))
        return dataclasses.replace(
            self,
            keys=put(self.keys, k, slice(None)),
            values=put(self.values, v, slice(None), slice(None)),
            positions=put(self.positions, positions),
            overflowed=self.overflowed | (positions >= self.capacity).any(axis=1),
        )


@dataclasses.dataclass(frozen=True)
class Full:
    """The kind of cache that has a slot for every position up to `max_length`."""

    def init(
        self, batch: int, max_length: int, kv_heads: int, head_dim: int, dtype: Any = jnp.bfloat16
    ) -> FullLayer:
        """An empty layer."""
        if min(batch, max_length, kv_heads, head_dim) < 1:
            raise ValueError("a cache's batch, max_length, kv_heads and head_dim must be positive")
        storage = bits.storage_dtype(dtype)
        return FullLayer(
            keys=jnp.zeros((batch, kv_heads, max_length, head_dim), storage),
            values=jnp.zeros((batch, kv_heads, head_dim, max_length), storage),
            positions=jnp.full((batch, max_length), -1, jnp.int32),
            overflowed=jnp.zeros(batch, bool),
            dtype=jnp.dtype(dtype),
        )
