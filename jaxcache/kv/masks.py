"""Masks: functions of query and key positions, which broadcast, that say what a query may see.

`attend` hides padding and empty slots itself, so a mask only ever speaks of real tokens.
"""

import dataclasses
from collections.abc import Callable

import jax

Mask = Callable[[jax.Array, jax.Array], jax.Array]


def causal(query: jax.Array, key: jax.Array) -> jax.Array:
    """A query sees itself and all before it."""
    return key <= query


def sliding(window: int) -> Mask:
    """A query sees the last `window` keys, itself included."""
    return _Sliding(_positive("window", window))


def chunked(size: int) -> Mask:
    """A query sees the keys so far in its own chunk of `size` positions."""
    return _Chunked(_positive("size", size))


# Classes rather than closures: equal masks compare equal, so layers share one trace.
@dataclasses.dataclass(frozen=True)
class _Sliding:
    window: int

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return causal(query, key) & (query - key < self.window)


@dataclasses.dataclass(frozen=True)
class _Chunked:
    size: int

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return causal(query, key) & (query // self.size == key // self.size)


def _positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"a mask's {name} must be at least 1, not {value}")
    return value
