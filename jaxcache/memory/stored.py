"""An array that lies outside JAX, and remembers where it came from."""

import dataclasses
import math
from typing import Any, Literal, Protocol, Self

import jax
import numpy as np
from jax.extend.core import primitives
from jax.sharding import NamedSharding, Sharding

from jaxcache.memory.buffers import allocate, as_bytes, cast_into

Tier = Literal["device", "host", "disk"]

# Casts go through a scratch buffer this large, which stays in the processor's cache.
_CAST_BYTES = 1 << 20


class Storage(Protocol):
    """Bytes that can be read at any offset, from any thread."""

    @property
    def tier(self) -> Tier: ...

    def read_into(self, buffer: np.ndarray, offset: int) -> None: ...


@dataclasses.dataclass(frozen=True)
class Origin:
    """What an array was besides its bytes. The default is a JAX array on the default device."""

    is_numpy: bool = False
    sharding: Sharding | None = None
    weak_type: bool = False
    key_dtype: Any = None  # for PRNG keys, whose bytes are those of their key data

    def with_first_axis(self, *spec: None) -> Self:
        """The origin of some rows: their first axis is not sharded, given None, or is gone."""
        if not isinstance(self.sharding, NamedSharding):
            return self
        sharding = self.sharding.update(spec=jax.P(*spec, *tuple(self.sharding.spec)[1:]))
        return dataclasses.replace(self, sharding=sharding)

    def restore(self, array: jax.Array) -> jax.Array:
        """Gives `array`, made from the stored bytes, its original type."""
        if self.key_dtype is not None:
            return jax.random.wrap_key_data(array, dtype=self.key_dtype)
        if self.weak_type:
            return primitives.convert_element_type_p.bind(
                array, new_dtype=array.dtype, weak_type=True, sharding=None
            )
        return array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stored:
    """An array in a file, or a NumPy array parked on the host. Nothing is read until it is needed.

    `jc.onload` brings it back, `np.asarray` reads it, and `jc.stream` takes it as an argument.
    """

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    dtype: Any
    # The type of one element as it lies in `storage`. It differs from `dtype` after `astype`,
    # and for PRNG keys, where it is a subarray type: one element is several words.
    encoding: np.dtype
    origin: Origin = Origin()
    name: str = "an array"

    @property
    def tier(self) -> Tier:
        return self.storage.tier

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size once read."""
        return self.size * self.dtype.itemsize

    def astype(self, dtype: Any) -> Self:
        """The same array, cast as it is read. A value that overflows raises then."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def rows(self, start: int, count: int) -> Self:
        """`self[start : start + count]`, unread."""
        if not 0 <= start <= start + count <= self.shape[0]:
            raise IndexError(f"{self.name} has no rows {start} to {start + count}")
        offset = self.offset + start * math.prod(self.shape[1:]) * self.encoding.itemsize
        shape, origin = (count, *self.shape[1:]), self.origin.with_first_axis(None)
        return dataclasses.replace(self, offset=offset, shape=shape, origin=origin)

    def row(self, index: int) -> Self:
        """`self[index]`, unread."""
        origin = self.origin.with_first_axis()
        return dataclasses.replace(self.rows(index, 1), shape=self.shape[1:], origin=origin)

    def view(self, buffer: np.ndarray) -> np.ndarray:
        """`buffer`, which is `nbytes` long, with this array's shape and element type."""
        if self.origin.key_dtype is not None:
            return buffer.view(self.encoding.base).reshape(*self.shape, *self.encoding.shape)
        return buffer.view(self.dtype).reshape(self.shape)

    def read_into(self, buffer: np.ndarray, start: int = 0) -> None:
        """Fills `buffer`, a flat array of bytes, with the elements from number `start` on."""
        itemsize = self.encoding.itemsize
        offset = self.offset + start * itemsize
        if self.origin.key_dtype is not None or self.dtype == self.encoding:
            self.storage.read_into(buffer, offset)
            return
        elements = buffer.view(self.dtype)
        step = _CAST_BYTES // itemsize
        scratch = np.empty(min(step, len(elements)), self.encoding)
        for first in range(0, len(elements), step):
            part = scratch[: len(elements) - first]
            self.storage.read_into(as_bytes(part), offset + first * itemsize)
            cast_into(elements[first : first + step], part, self.name)

    def read(self) -> np.ndarray:
        """The values, in a new buffer that JAX can adopt."""
        buffer = allocate(self.nbytes)
        self.read_into(buffer)
        return self.view(buffer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("reading a Stored array makes a copy")
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"Stored({self.dtype.name}{list(self.shape)}, tier={self.tier!r})"
