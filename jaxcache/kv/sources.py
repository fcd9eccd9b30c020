"""Keys and values as attention reads them: a block of slots at a time."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv.layer import STATIC, pytree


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
