"""Reading an array that does not lie row-major, a tile at a time.

A tile is read into the processor's cache and reordered from there, so a transposition needs no
second copy of the array, and is several times as fast as NumPy's of the whole.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxcache.memory.buffers import ALIGNMENT, allocate, cast_into

_TILE_BYTES = 1 << 20
# A transposition writes runs of as many elements as its tile has rows, and short runs are slow.
_TILE_ROWS = 256
_LARGEST_TILE = 8 << 20
_BLOCK_BYTES = 256 << 10  # stays in a core's own cache
_GAP_WORTH_SKIPPING = 4096


class Strided(NamedTuple):
    """Where the elements of an array lie. Its shape is that of the target that it is read into."""

    storage: Any
    offset: int
    strides: tuple[int, ...]
    encoding: np.dtype
    name: str

    def reads(self, target: np.ndarray) -> list[Callable[[], None]]:
        """Calls, for any threads, that fill `target` between them."""
        if not target.size:
            return []
        backwards = tuple(axis for axis, stride in enumerate(self.strides) if stride < 0)
        offset = self.offset + sum((target.shape[i] - 1) * self.strides[i] for i in backwards)
        axes = sorted(range(target.ndim), key=lambda axis: -abs(self.strides[axis]))
        strides = tuple(abs(self.strides[axis]) for axis in axes if target.shape[axis] > 1)
        target = np.flip(target, backwards) if backwards else target
        source = self._replace(offset=offset, strides=strides)
        return list(source._tiles(target.transpose(axes).squeeze()))

    def range_reads(
        self, shape: tuple[int, ...], start: int, target: np.ndarray
    ) -> Iterator[Callable[[], None]]:
        """As `reads`, for a flat `target` and the elements from number `start` on."""
        if len(target) in (0, math.prod(shape)):
            yield from self.reads(target.reshape(shape)) if len(target) else ()
            return
        length = math.prod(shape[1:])
        while len(target):
            row, within = divmod(start, length)
            if within or len(target) < length:
                count = min(length - within, len(target))
                yield from self._row(row).range_reads(shape[1:], within, target[:count])
            else:
                count = len(target) // length * length
                yield from self._from(row).reads(target[:count].reshape(-1, *shape[1:]))
            start, target = start + count, target[count:]

    def _from(self, row: int) -> "Strided":
        return self._replace(offset=self.offset + row * self.strides[0])

    def _row(self, row: int) -> "Strided":
        return self._from(row)._replace(strides=self.strides[1:])

    def _span(self, shape: tuple[int, ...]) -> int:
        reaches = ((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return sum(reaches) + self.encoding.itemsize

    def _tiles(self, target: np.ndarray) -> Iterator[Callable[[], None]]:
        """The strides are by now in falling order, and none is negative."""
        if not target.ndim or not self.strides[0]:
            yield partial(self._read_tile, target)
            return
        row_bytes = self._row(0)._span(target.shape[1:])
        step = max(self.strides[0], row_bytes)
        is_seekable = self.storage.tier == "disk" and getattr(self.storage, "is_in_order", True)
        skips = is_seekable and step - row_bytes >= _GAP_WORTH_SKIPPING
        if step > _LARGEST_TILE or (skips and target.ndim > 2):
            for row in range(len(target)):
                yield from self._row(row)._tiles(target[row, ...])
            return
        count = max(_TILE_BYTES // step, min(_TILE_ROWS, _LARGEST_TILE // step))
        for row in range(0, len(target), count):
            read = self._from(row)._read_rows if skips else self._from(row)._read_tile
            yield partial(read, target[row : row + count])

    def _read_tile(self, target: np.ndarray) -> None:
        self.storage.read_into(data := allocate(self._span(target.shape)), self.offset)
        assign(target, np.ndarray(target.shape, self.encoding, data, 0, self.strides), self.name)

    def _read_rows(self, target: np.ndarray) -> None:
        rows = np.empty((len(target), self._row(0)._span(target.shape[1:])), np.uint8)
        for i, row in enumerate(rows):
            self.storage.read_into(row, self.offset + i * self.strides[0])
        strides = (rows.shape[1], *self.strides[1:])
        assign(target, np.ndarray(target.shape, self.encoding, rows, 0, strides), self.name)


def assign(target: np.ndarray, source: np.ndarray, name: str) -> None:
    """As `cast_into`, and faster when the two lie in different orders."""
    if source.ndim < 2 or target.strides[-1] == target.itemsize:
        return cast_into(target, source, name)
    # NumPy copies bfloat16 and its kin through a call for each element.
    bits = f"u{target.itemsize}" if target.itemsize in (1, 2, 4, 8) else target.dtype
    step = max(_BLOCK_BYTES // target[:, 0].nbytes, 1)
    # Rows a power of two apart would compete for the same few lines of the cache.
    length = source[0, :step].size + ALIGNMENT // target.itemsize
    padded = np.empty((len(source), length), target.dtype)
    for first in range(0, source.shape[1], step):
        block = source[:, first : first + step]
        cast_into(staged := padded[:, : block[0].size].reshape(block.shape), block, name)
        target.view(bits)[:, first : first + step] = staged.view(bits)
    return None
