"""Masks: functions of query and key positions, which broadcast, that say what a query may see.

`attend` hides padding and empty slots itself, so a mask only ever speaks of real tokens. Those here
combine with `&` and `|`, and are pytrees. One that holds arrays takes the batch as its first axis.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp

from jaxcache.kv.layer import pytree

__all__ = [
    "Mask",
    "bidirectional",
    "causal",
    "chunked",
    "dense",
    "mask_sizes",
    "packed",
    "padding",
    "positions_of",
    "prefix",
    "sliding",
]

MaskLike = Callable[[jax.Array, jax.Array], jax.Array]


class Mask(abc.ABC):
    """A function of query and key positions, which combines with others by `&` and `|`.

    What is known of it besides its values lets attention skip keys.
    """

    @abc.abstractmethod
    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array: ...

    def earliest(self, query: jax.Array) -> jax.Array:
        """No key before this is seen."""
        return jnp.zeros_like(query)

    def least_length(self) -> Any:
        """How many positions a row must have, because its first query sees them all."""
        return 0

    @property
    def reach(self) -> float | None:
        """How many keys, up to its own, some query is sure to see. None if that is not known."""
        return None

    @property
    def is_causal(self) -> bool:
        return False

    @property
    def counts_columns(self) -> bool:
        """Whether it must be given column numbers, as its positions start again within a row."""
        return False

    def __and__(self, other: MaskLike) -> "Mask":
        return _Both(self, as_mask(other))

    def __or__(self, other: MaskLike) -> "Mask":
        return _Either(self, as_mask(other))

    __rand__, __ror__ = __and__, __or__


def sliding(window: int) -> Mask:
    """A query sees the last `window` keys, itself included."""
    return Sliding(_positive("window", window))


def chunked(size: int) -> Mask:
    """A query sees the keys so far in its own chunk of `size` positions."""
    return Chunked(_positive("size", size))


def prefix(length: Any) -> Mask:
    """Causal, but all see the first `length` positions. It may be given for each row."""
    return causal | _Before(length if isinstance(length, int) else jnp.asarray(length))


def packed(positions: Any) -> Mask:
    """Causal within each of the sequences that lie end to end in `positions`, `[batch, tokens]`.

    >>> dense(packed([[0, 1, 0]]), jnp.arange(3)[None], 3).astype(int).tolist()
    [[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]
    """
    steps = jnp.diff(positions := jnp.asarray(positions), axis=1, prepend=positions[:, :1] - 1)
    return causal & _SameSequence(jnp.cumsum(steps != 1, axis=1))


def padding(is_real: Any) -> Mask:
    """Hides the keys at whose position `is_real`, `[batch, length]`, is false or has ended."""
    return _Listed(jnp.asarray(is_real, bool))


def positions_of(attention_mask: Any) -> jax.Array:
    """The positions for a tokenizer's mask: each row counts from its first real token.

    >>> positions_of([[0, 1, 1]]).tolist()
    [[-1, 0, 1]]
    """
    is_real = jnp.asarray(attention_mask, bool)
    return jnp.where(is_real, jnp.cumsum(is_real, axis=-1, dtype=jnp.int32) - 1, -1)


def mask_sizes(positions: Any, capacity: int, window: int | None = None) -> tuple[int, jax.Array]:
    """How many keys a step can see, which is static, and for each row the position of the first.

    >>> length, offset = mask_sizes(jnp.array([[9, 10]]), capacity=64, window=4)
    >>> length, offset.tolist()
    (5, [6])
    """
    starts = first_of(positions := jnp.asarray(positions))
    if window is None:
        return capacity, jnp.zeros_like(starts)
    return window - 1 + positions.shape[1], sliding(window).earliest(starts)


def dense(mask: MaskLike, positions: Any, length: int, offset: Any = 0) -> jax.Array:
    """`mask` as `[batch, tokens, length]`, for a kernel that wants one. See `mask_sizes`."""
    keys = jnp.reshape(offset, (-1, 1)) + jnp.arange(length)
    return visible(mask, jnp.asarray(positions), keys)


def visible(mask: MaskLike, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """`[batch, queries, keys]`, with padding and empty slots hidden."""
    queries, keys = queries[:, :, None], keys[:, None, :]
    if jnp.issubdtype(jnp.result_type(is_seen := mask(queries, keys)), jnp.inexact):
        raise TypeError("a mask gives True where a key is seen, and not a number to add")
    return is_seen & (queries >= 0) & (keys >= 0)


def first_of(positions: jax.Array) -> jax.Array:
    """Each row's least real position, or 0 if it has none."""
    last = positions.max(axis=1, keepdims=True)
    return jnp.maximum(jnp.where(positions >= 0, positions, last).min(axis=1), 0)


def as_mask(mask: MaskLike) -> Mask:
    if not callable(mask):
        raise TypeError(f"a mask is a function of positions, not a {type(mask).__name__}")
    return mask if isinstance(mask, Mask) else _Function(mask)


def _positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"a mask's {name} must be at least 1, not {value}")
    return value


# Classes rather than closures: equal masks compare equal, so layers share one trace.
@dataclass_transform(frozen_default=True)
def _static(kind: Any) -> Any:
    return jax.tree_util.register_static(dataclasses.dataclass(frozen=True)(kind))


@_static
class _Bidirectional(Mask):
    """A query sees every key."""

    reach = math.inf

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.ones(jnp.broadcast_shapes(jnp.shape(query), jnp.shape(key)), bool)


@_static
class _Causal(Mask):
    """A query sees itself, and all the keys before it."""

    reach, is_causal = math.inf, True

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return key <= query


bidirectional: Mask = _Bidirectional()
causal: Mask = _Causal()


@_static
class Sliding(Mask):
    window: int
    is_causal = True

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return causal(query, key) & (query - key < self.window)

    def earliest(self, query: jax.Array) -> jax.Array:
        return jnp.maximum(query - self.window + 1, 0)

    @property
    def reach(self) -> int:
        return self.window


@_static
class Chunked(Mask):
    size: int
    is_causal = True

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return causal(query, key) & (query // self.size == key // self.size)

    def earliest(self, query: jax.Array) -> jax.Array:
        return query // self.size * self.size

    @property
    def reach(self) -> int:
        return self.size


@_static
class _Function(Mask):
    fn: MaskLike

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return self.fn(query, key)


@pytree
class _Before(Mask):
    length: Any
    reach = math.inf

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        rows = (-1, *[1] * (jnp.ndim(key) - 1))
        return key < (self.length.reshape(rows) if jnp.ndim(self.length) else self.length)

    def least_length(self) -> Any:
        return self.length


@pytree
class _SameSequence(Mask):
    numbers: jax.Array
    counts_columns = True

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return _look_up(self.numbers, query, -1) == _look_up(self.numbers, key, -2)


@pytree
class _Listed(Mask):
    is_real: jax.Array

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return _look_up(self.is_real, key, False)


def _look_up(table: jax.Array, positions: jax.Array, absent: Any) -> jax.Array:
    rows = jnp.arange(len(table)).reshape(-1, *[1] * (jnp.ndim(positions) - 1))
    return table.at[rows, positions].get(
        mode="fill", fill_value=absent, wrap_negative_indices=False
    )


@pytree
class _Both(Mask):
    a: Mask
    b: Mask

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return self.a(query, key) & self.b(query, key)

    def earliest(self, query: jax.Array) -> jax.Array:
        return jnp.maximum(self.a.earliest(query), self.b.earliest(query))

    def least_length(self) -> Any:
        return 0 if self.is_causal else jnp.maximum(self.a.least_length(), self.b.least_length())

    @property
    def is_causal(self) -> bool:
        return self.a.is_causal or self.b.is_causal

    @property
    def counts_columns(self) -> bool:
        return self.a.counts_columns or self.b.counts_columns


@pytree
class _Either(Mask):
    a: Mask
    b: Mask

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return self.a(query, key) | self.b(query, key)

    def earliest(self, query: jax.Array) -> jax.Array:
        return jnp.minimum(self.a.earliest(query), self.b.earliest(query))

    def least_length(self) -> Any:
        return jnp.maximum(self.a.least_length(), self.b.least_length())

    @property
    def reach(self) -> float | None:
        return max((x for x in (self.a.reach, self.b.reach) if x is not None), default=None)

    @property
    def is_causal(self) -> bool:
        return self.a.is_causal and self.b.is_causal

    @property
    def counts_columns(self) -> bool:
        return self.a.counts_columns or self.b.counts_columns
