"""What every layer of a cache can do, and what every kind of cache is."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache.kv.codecs import Codec, Packed, Plain
from jaxcache.kv.faults import Fault

if TYPE_CHECKING:
    from jaxcache.kv.blockwise import Attention
    from jaxcache.kv.steps import Step


# For an indexed update that passes over -1, and whatever else is out of range.
DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


STATIC = {"static": True}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(kind: Any) -> Any:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(kind))


@dataclasses.dataclass(frozen=True)
class Layer(abc.ABC):
    """One layer's state, as a pytree. Use it through the functions of `kv`.

    Its `lengths`, `[batch]`, are one past each row's last position.
    """

    lengths: jax.Array
    faults: jax.Array  # [batch], see `Fault`

    @property
    @abc.abstractmethod
    def capacity(self) -> int:
        """The slots that a row has now."""

    @property
    def is_static(self) -> bool:
        """Whether its shapes never change."""
        return True

    @property
    def is_sliding(self) -> bool:
        """Whether it drops old keys."""
        return False

    @property
    def is_cross(self) -> bool:
        """Whether it holds an encoder's keys."""
        return False

    @property
    def is_paged(self) -> bool:
        return False

    @abc.abstractmethod
    def cropped(self, lengths: jax.Array) -> Self:
        """`lengths` are no more than its own."""

    @abc.abstractmethod
    def emptied(self, rows: jax.Array) -> Self:
        """`rows` is true for each row that starts again."""

    def taken(self, rows: jax.Array) -> Self:
        """With these rows, in this order."""
        taken = jax.tree.map(lambda x: on_device(x).at[rows].get(mode="clip"), self)
        return taken.replace(faults=self._taken_faults(rows))

    @final
    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @final
    def _taken_faults(self, rows: jax.Array) -> jax.Array:
        return self.faults.at[rows].get(mode="fill", fill_value=Fault.NO_SUCH_ROW.value)

    @final
    def _started_again(self, rows: jax.Array) -> Self:
        return self.replace(
            lengths=jnp.where(rows, 0, self.lengths), faults=jnp.where(rows, 0, self.faults)
        )


@dataclasses.dataclass(frozen=True)
class AttentionLayer(Layer):
    """`keys` and `values` are as its codec makes them."""

    keys: Any
    values: Any
    codec: Codec = dataclasses.field(metadata=STATIC)
    # Heads, and the widths of a key and of a value.
    sizes: tuple[int, int, int] = dataclasses.field(metadata=STATIC)

    @abc.abstractmethod
    def attend(
        self, attention: "Attention", k: Any, v: Any, step: "Step"
    ) -> tuple[jax.Array, Self]:
        """Stores `k` and `v`, which are encoded, and attends to all that it then holds."""

    @final
    def with_entries(self, fn: Callable[..., jax.Array], *others: Any) -> Self:
        """With `fn` of each array of keys and of values, and of its fellows in `others`."""
        keys, values = jax.tree.map(fn, (self.keys, self.values), *others)
        return self.replace(keys=keys, values=values)


class Sizes(NamedTuple):
    """What a layer is made to hold."""

    batch: int
    max_length: int
    heads: int
    key_dim: int
    value_dim: int
    dtype: Any
    bits: int | None = None

    def fields(self, *axes: int) -> dict[str, Any]:
        """Those of an empty `AttentionLayer`, whose entries have `axes` before their last."""
        codec = (
            Plain.for_storing(self.dtype) if self.bits is None else Packed(self.dtype, self.bits)
        )
        if self.bits == 4 and (self.key_dim % 2 or self.value_dim % 2):
            raise ValueError("a 4-bit cache needs an even head_dim")
        keys, values = (
            jax.tree.map(
                lambda x: jnp.zeros((*axes, *x.shape), x.dtype),
                jax.eval_shape(codec.encode, jax.ShapeDtypeStruct((dim,), self.dtype)),
            )
            for dim in (self.key_dim, self.value_dim)
        )
        sizes = self.heads, self.key_dim, self.value_dim
        return {"keys": keys, "values": values, "codec": codec, "sizes": sizes} | counters(
            self.batch
        )


class Kind(abc.ABC):
    """A way to store keys and values. It is hashable, and holds no arrays."""

    @final
    def init(
        self,
        batch: int,
        max_length: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any = jnp.bfloat16,
        *,
        value_dim: int | None = None,
    ) -> Any:
        """An empty layer. Values are as wide as keys, unless there is a `value_dim`."""
        value_dim = head_dim if value_dim is None else value_dim
        check_sizes(1, batch=batch, max_length=max_length, kv_heads=kv_heads, head_dim=head_dim)
        check_sizes(1, value_dim=value_dim)
        if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize < 2:
            raise ValueError("a cache's dtype must be a float of 16 bits or more: see kv.Quantized")
        return self.build(Sizes(batch, max_length, kv_heads, head_dim, value_dim, jnp.dtype(dtype)))

    @abc.abstractmethod
    def build(self, sizes: Sizes) -> AttentionLayer: ...


def counters(batch: int) -> dict[str, Any]:
    return {"lengths": jnp.zeros(batch, jnp.int32), "faults": jnp.zeros(batch, jnp.int32)}


def check_sizes(least: int, **sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < least:
            wanted = "positive" if least else "0 or more"
            raise ValueError(f"a cache's {name} must be a whole number, and {wanted}, not {size!r}")


def is_on_host(array: Any) -> bool:
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_concrete and array.sharding.memory_kind in ("pinned_host", "unpinned_host")


def on_device(array: Any) -> jax.Array:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError("the cache is on disk, or is abstract: jc.onload it first")
    if is_on_host(array):  # With a sharding, jax 0.12.1 on CPU refuses a step's own results.
        return jax.device_put(array, jax.memory.Space.Device)
    return jnp.asarray(array)
