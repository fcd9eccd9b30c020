"""An array that lies outside JAX, and remembers where it came from."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxcache.memory.buffers import allocate, as_bytes, cast_into
from jaxcache.memory.layout import Layout
from jaxcache.memory.strided import Strided

Tier = Literal["device", "host", "disk"]

UNNAMED = "an array"
# Larger arrays are read in pieces, by several threads.
PIECE_BYTES = 4 << 20
# Casts go through a scratch buffer this large, which stays in the processor's cache.
_CAST_BYTES = 1 << 20


class Storage(Protocol):
    """Bytes that can be read at any offset, from any thread.

    One that is made of other arrays may also have `is_in_order` and `reads(buffer, offset)`.
    """

    @property
    def tier(self) -> Tier: ...

    def read_into(self, buffer: np.ndarray, offset: int) -> None: ...


@dataclasses.dataclass(frozen=True)
class Origin:
    """What an array was besides its bytes. The default is a JAX array on the default device."""

    framework: Any = None  # a `Framework`, for an array that was not JAX's
    device: Any = None  # of that framework
    sharding: Sharding | None = None
    device_layout: Any = None  # a JAX array's own, unless it was row-major
    weak_type: bool = False
    is_wide: bool = False  # a JAX array of 64 bits, which returns so even if x64 is off by then
    key_dtype: Any = None  # for PRNG keys, whose bytes are those of their key data

    def with_first_axis(self, *spec: None) -> Self:
        """The origin of some rows: their first axis is not sharded, given None, or is gone."""
        sharding = self.sharding
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=jax.P(*spec, *tuple(sharding.spec)[1:]))
        return dataclasses.replace(self, sharding=sharding, device_layout=None)


PLAIN = Origin()


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Stored:
    """An array in a file, or a NumPy or torch array parked on the host. It is read when needed.

    `jc.onload` brings it back, `np.asarray` reads it, and `jc.stream` takes it as an argument.
    """

    storage: Storage
    offset: int  # of the first element
    shape: tuple[int, ...]
    dtype: Any
    # The type of one element as it lies in `storage`. It differs from `dtype` after `astype`,
    # and for PRNG keys, where it is a subarray type: one element is several words.
    encoding: np.dtype
    origin: Origin = PLAIN
    strides: tuple[int, ...] | None = None  # in bytes of `storage`; None for row-major
    name: str = UNNAMED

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
        """Its size once read: of this process's shards, if it is split between processes."""
        return math.prod(self._local_shape) * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        return Layout.of(self._local_shape, self.strides, self.encoding.itemsize)

    @property
    def is_in_order(self) -> bool:
        """Whether a run of its elements can be read without touching the others."""
        return self.layout.is_row_major and getattr(self.storage, "is_in_order", True)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for arrays that read the same bytes in the same way."""
        return self.storage, self.offset, self.layout, self.dtype, self.encoding, self.origin

    @property
    def _local_shape(self) -> tuple[int, ...]:
        if not is_split(sharding := self.origin.sharding):
            return self.shape
        assert sharding is not None
        return (len(local_shards(sharding, self.shape)), *sharding.shard_shape(self.shape))

    def at(self, storage: Storage, offset: int) -> "Stored":
        """The same array, once its bytes have been copied to `storage`."""
        same = self.shape, self.dtype, self.encoding, self.origin, self.strides, self.name
        return Stored(storage, offset, *same)

    def astype(self, dtype: Any) -> Self:
        """The same array, cast as it is read. A value that overflows raises then."""
        rest = self.encoding, self.origin, self.strides, self.name
        return type(self)(self.storage, self.offset, self.shape, np.dtype(dtype), *rest)

    def rows(self, start: int, count: int) -> Self:
        """`self[start : start + count]`, unread."""
        if not 0 <= start <= start + count <= self.shape[0]:
            raise IndexError(f"{self.name} has no rows {start} to {start + count}")
        self.check_whole()
        offset = self.offset + start * self.layout.strides[0]
        shape, origin = (count, *self.shape[1:]), self.origin.with_first_axis(None)
        return dataclasses.replace(self, offset=offset, shape=shape, origin=origin)

    def row(self, index: int) -> Self:
        """`self[index]`, unread."""
        return dataclasses.replace(
            self.rows(index, 1),
            shape=self.shape[1:],
            strides=self.strides and self.strides[1:],
            origin=self.origin.with_first_axis(),
        )

    def view(self, buffer: np.ndarray) -> np.ndarray:
        """`buffer`, which is `nbytes` long, with this array's shape and element type."""
        dtype = self.dtype if self.origin.key_dtype is None else self.encoding
        return np.ndarray(self._local_shape, dtype, buffer)

    def read_into(self, buffer: np.ndarray, start: int = 0) -> None:
        """Fills `buffer`, a flat array of bytes, with the elements from number `start` on."""
        if self.strides and not self.layout.is_row_major:
            for read in self.reads(buffer, start):
                read()
            return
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

    def reads(self, buffer: np.ndarray, start: int = 0) -> list[Callable[[], None]]:
        """`read_into(buffer, start)`, as calls that different threads can make."""
        if self.strides and not self.layout.is_row_major:
            source = Strided(self.storage, self.offset, self.strides, self.encoding, self.name)
            return list(source.range_reads(self.shape, start, buffer.view(self.dtype)))
        itemsize = self.dtype.itemsize
        if hasattr(self.storage, "reads") and self.dtype == self.encoding:
            return self.storage.reads(buffer, self.offset + start * itemsize)
        return [
            functools.partial(
                self.read_into, buffer[first : first + PIECE_BYTES], start + first // itemsize
            )
            for first in range(0, len(buffer), PIECE_BYTES)
        ]

    def read(self) -> np.ndarray:
        """The values, row-major, in a new buffer that JAX can adopt."""
        self.check_whole()
        buffer = allocate(self.nbytes)
        self.read_into(buffer)
        return self.view(buffer)

    def check_whole(self) -> None:
        if is_split(self.origin.sharding):
            raise ValueError(f"this process holds only its own shards of {self.name}: onload it")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("reading a Stored array makes a copy")
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"Stored({self.dtype.name}{list(self.shape)}, tier={self.tier!r})"


def is_split(sharding: Sharding | None) -> bool:
    """Whether an array has shards that only other processes hold."""
    return sharding is not None and not (
        sharding.is_fully_addressable or sharding.is_fully_replicated
    )


@functools.lru_cache(256)
def local_shards(sharding: Sharding, shape: tuple[int, ...]) -> list[list[Any]]:
    """For each distinct shard of this process, in the order they are stored, who holds it."""
    holders: dict[tuple[int, ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders.setdefault(tuple(part.start or 0 for part in index or ()), []).append(device)
    return [holders[corner] for corner in sorted(holders)]
