"""The caches that keep position `p` in slot `p`: of a fixed size, growing, or filled once."""

import dataclasses
from typing import Any, Literal, Self, final

import jax
import jax.numpy as jnp

from jaxcache.kv.blockwise import Attention
from jaxcache.kv.faults import Fault, noted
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
from jaxcache.kv.sources import Rows
from jaxcache.kv.steps import Step


@dataclasses.dataclass(frozen=True)
class RowLayer(AttentionLayer):
    """Each row has its own slots: keys and values are `[batch, kv_heads, slots, *]`.

    If it `is_turned`, values have their slots last, which makes their product faster on CPU.
    """

    positions: jax.Array  # [batch, slots], -1 where empty
    is_turned: bool = dataclasses.field(metadata=STATIC)

    @property
    def capacity(self) -> int:
        return self.positions.shape[-1]

    def cropped(self, lengths: jax.Array) -> Self:
        positions = jnp.where(self.positions < lengths[:, None], self.positions, -1)
        return self.replace(positions=positions, lengths=lengths)

    def emptied(self, rows: jax.Array) -> Self:
        positions = jnp.where(rows[:, None], -1, self.positions)
        return self._started_again(rows).replace(positions=positions)

    @final
    def source(self, positions: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> Rows:
        return Rows(self.keys, self.values, positions, bounds, self.is_turned)

    @final
    def written(self, k: Any, v: Any, step: Step, slots: jax.Array) -> Self:
        """A token whose slot is -1, or past the end, is dropped."""
        rows = jnp.arange(slots.shape[0])[:, None]

        def put(old: Any, new: Any, *between: slice) -> Any:
            return jax.tree.map(lambda a, b: a.at[rows, *between, slots].set(b, **DROP), old, new)

        return self.replace(
            keys=put(self.keys, k, slice(None)),
            values=put(self.values, v, *[slice(None)] * (1 + self.is_turned)),
            positions=self.positions.at[rows, slots].set(step.positions, **DROP),
            lengths=jnp.maximum(self.lengths, step.lengths),
        )


@final
@pytree
class FullLayer(RowLayer):
    """A layer of a `Full`, `Growing` or `Cross` cache: position `p` lies in slot `p`."""

    role: Literal["fixed", "growing", "cross"] = dataclasses.field(metadata=STATIC)

    @property
    def is_static(self) -> bool:
        return self.role != "growing"

    @property
    def is_cross(self) -> bool:
        return self.role == "cross"

    def cropped(self, lengths: jax.Array) -> Self:
        return self if self.is_cross else RowLayer.cropped(self, lengths)

    def grown(self, length: int) -> Self:
        """Doubled until it has `length` slots, if it grows."""
        if self.is_static or length <= self.capacity:
            return self
        more = (self.capacity << ((length - 1) // self.capacity).bit_length()) - self.capacity

        def pad(entries: Any, axis: int, value: int = 0) -> Any:
            widths = [(0, more * (i == axis)) for i in range(jax.tree.leaves(entries)[0].ndim)]
            return jax.tree.map(
                lambda x: jnp.pad(on_device(x), widths, constant_values=value), entries
            )

        keys, values = pad(self.keys, 2), pad(self.values, 2 + self.is_turned)
        return self.replace(keys=keys, values=values, positions=pad(self.positions, 1, -1))

    def attend(self, attention: Attention, k: Any, v: Any, step: Step) -> tuple[jax.Array, Self]:
        is_asking = attention.positions.max(axis=1) >= 0
        if k is None:
            unfilled = is_asking & (self.lengths == 0)
            layer = self.replace(faults=noted(self.faults, Fault.UNFILLED, unfilled))
        else:
            layer = self.emptied(jnp.ones_like(is_asking)) if self.is_cross else self
            layer = layer.written(k, v, step, step.positions)
            overflows = step.lengths > self.capacity
            layer = layer.replace(faults=noted(layer.faults, Fault.OVERFLOW, overflows))
        bounds = seen_range(attention, layer.lengths, self.capacity)
        return attention(layer.source(layer.positions, bounds)), layer


def seen_range(attention: Attention, lengths: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """The least position that any query sees, and one past the greatest."""
    positions, mask = attention.positions, attention.mask
    start = jnp.where(positions >= 0, mask.earliest(positions), slots).min()
    stops = jnp.minimum(lengths[:, None], positions + 1) if mask.is_causal else lengths[:, None]
    return start, jnp.minimum(jnp.where(positions >= 0, stops, 0).max(), slots)


def row_fields(sizes: Sizes, slots: int) -> dict[str, Any]:
    positions = jnp.full((sizes.batch, slots), -1, jnp.int32)
    fields = sizes.fields(sizes.batch, sizes.heads, slots)
    if is_turned := fields["codec"].is_for_cpu:
        fields["values"] = fields["values"].swapaxes(2, 3)
    return fields | {"positions": positions, "is_turned": is_turned}


@final
@dataclasses.dataclass(frozen=True)
class Full(Kind):
    """The kind of cache with a slot for every position up to `max_length`."""

    def build(self, sizes: Sizes) -> FullLayer:
        return FullLayer(**row_fields(sizes, sizes.max_length), role="fixed")


@final
@dataclasses.dataclass(frozen=True)
class Growing(Kind):
    """The kind of cache whose slots `kv.reserve` doubles as they fill.

    It starts with `initial` slots, or `max_length` if that is less.
    """

    initial: int = 128

    def __post_init__(self) -> None:
        check_sizes(1, initial=self.initial)

    def build(self, sizes: Sizes) -> FullLayer:
        return FullLayer(**row_fields(sizes, min(self.initial, sizes.max_length)), role="growing")


@final
@dataclasses.dataclass(frozen=True)
class Cross(Kind):
    """The kind of cache that holds up to `max_length` of an encoder's keys.

    `attend` replaces them if it is given any, and else reads them.
    """

    def build(self, sizes: Sizes) -> FullLayer:
        return FullLayer(**row_fields(sizes, sizes.max_length), role="cross")
