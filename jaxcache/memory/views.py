"""NumPy's views and joins for `Stored` arrays. They read nothing, and keep no origin."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxcache.memory.buffers import cast_into
from jaxcache.memory.stored import PLAIN, Storage, Stored


def transposed(x: Stored, axes: Sequence[int]) -> Stored:
    strides = x.layout.strides
    return _view(x, 0, tuple([x.shape[i] for i in axes]), tuple([strides[i] for i in axes]))


def flipped(x: Stored, axes: Sequence[int]) -> Stored:
    return sliced(x, [slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)])


def sliced(x: Stored, index: Sequence[slice]) -> Stored:
    """`x[index]`, for the first axes."""
    if _is_stack(x) and index:  # Each part can then skip what is not wanted of it.
        parts = [sliced(part, index[1:]) for part in x.storage.parts[index[0]]]  # type: ignore[attr-defined]
        if parts:
            return joined(parts, (len(parts), *parts[0].shape))
    whole = [slice(None)] * (x.ndim - len(index))
    kept = [range(size)[part] for size, part in zip(x.shape, (*index, *whole), strict=True)]
    pairs = list(zip(kept, x.layout.strides, strict=True))
    shift = sum(part.start * stride for part, stride in pairs if part)
    return _view(x, shift, tuple(map(len, kept)), tuple(part.step * s for part, s in pairs))


def is_worth_slicing(x: Stored) -> bool:
    """Whether a slice of `x` takes less reading than the whole."""
    if _is_stack(x):
        return all(map(is_worth_slicing, x.storage.parts))  # type: ignore[attr-defined]
    return getattr(x.storage, "is_in_order", True)


def broadcast(x: Stored, shape: tuple[int, ...]) -> Stored:
    """`x`, with its axes of length one repeated to fill `shape`."""
    pairs = zip(x.shape, x.layout.strides, strict=True)
    return _view(x, 0, shape, tuple(0 if size == 1 else stride for size, stride in pairs))


def reshaped(x: Stored, shape: tuple[int, ...]) -> Stored:
    if shape == x.shape:
        return x
    if math.prod(shape) != x.size:
        raise ValueError(f"{x.name} is {x.shape}, and cannot be made {shape}")
    if x.layout.is_row_major:
        return _view(x, 0, shape, None)
    # NumPy works out the strides, if there are any, on an array that is never read.
    stand_in = as_strided(np.empty(1, x.encoding), x.shape, x.layout.strides)
    try:
        return _view(x, 0, shape, np.reshape(stand_in, shape, copy=False).strides)
    except ValueError:
        return joined([x], shape)


def joined(parts: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    """The elements of `parts`, one after another, in `shape`. All take the dtype of the first."""
    if len(parts) == 1 and parts[0].layout.is_row_major:
        return reshaped(parts[0], shape)
    dtype = parts[0].dtype
    storage = _Joined([part if part.dtype == dtype else part.astype(dtype) for part in parts])
    return Stored(storage, 0, shape, dtype, dtype, name=parts[0].name)


def elementwise(fn: Callable[..., np.ndarray], *operands: Stored, dtype: Any = None) -> Stored:
    """`fn` of arrays of one shape, in `dtype` or else that of the first."""
    dtype = np.dtype(dtype or operands[0].dtype)
    storage: Storage = _Elementwise(fn, operands, dtype)
    return Stored(storage, 0, operands[0].shape, dtype, dtype, name=operands[0].name)


def are_equal(a: Stored, b: Stored) -> bool:
    """Whether two arrays hold the same values. This does read them, up to the first difference."""
    if a.shape != b.shape or a.key == b.key:
        return a.shape == b.shape
    unequal = elementwise(lambda x, y: (x != y) & ((x == x) | (y == y)), a, b, dtype=bool)
    flat, step = reshaped(unequal, (a.size,)), 1 << 20
    return not any(sliced(flat, [slice(i, i + step)]).read().any() for i in range(0, a.size, step))


def _is_stack(x: Stored) -> bool:
    if not isinstance(x.storage, _Joined) or x.strides or x.offset or x.dtype != x.encoding:
        return False
    parts = x.storage.parts
    return all((len(parts), *part.shape) == x.shape for part in parts)


def _view(x: Stored, shift: int, shape: tuple[int, ...], strides: Any) -> Stored:
    return Stored(x.storage, x.offset + shift, shape, x.dtype, x.encoding, PLAIN, strides, x.name)


class _Joined:
    def __init__(self, parts: Sequence[Stored]) -> None:
        self.parts = parts
        self._starts = list(itertools.accumulate((part.nbytes for part in parts), initial=0))
        self.tier = parts[0].tier
        self.is_in_order = all(part.is_in_order for part in parts)

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        for part, piece, start in self._pieces(buffer, offset):
            part.read_into(piece, start)

    def reads(self, buffer: np.ndarray, offset: int) -> list[Callable[[], None]]:
        """A part knows best how to cut itself up."""
        pieces = self._pieces(buffer, offset)
        return [read for part, piece, start in pieces for read in part.reads(piece, start)]

    def _pieces(self, buffer: np.ndarray, offset: int) -> Iterator[tuple[Stored, np.ndarray, int]]:
        while len(buffer):
            i = bisect.bisect_right(self._starts, offset) - 1
            part, count = self.parts[i], self._starts[i + 1] - offset
            yield part, buffer[:count], (offset - self._starts[i]) // part.dtype.itemsize
            buffer, offset = buffer[count:], offset + count


class _Elementwise:
    def __init__(self, fn: Callable[..., Any], operands: Sequence[Stored], dtype: np.dtype) -> None:
        self._fn, self._operands, self._dtype = fn, operands, dtype
        self.tier = operands[0].tier
        self.is_in_order = all(x.is_in_order or 0 in x.layout.strides for x in operands)

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        target = buffer.view(self._dtype)
        values = [np.empty(len(target), operand.dtype) for operand in self._operands]
        for operand, value in zip(self._operands, values, strict=True):
            operand.read_into(value.view(np.uint8), offset // self._dtype.itemsize)
        cast_into(target, self._fn(*values), self._operands[0].name)
