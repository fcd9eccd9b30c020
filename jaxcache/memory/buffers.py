"""Host memory as bytes: buffers that JAX adopts without a copy, and checked casts."""

import contextlib
import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

# JAX's CPU backend copies a NumPy array unless it starts at a multiple of this.
ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
HUGE_BYTES = 2 * _HUGE_PAGE  # the least that huge pages are asked for
_MAPPED_BYTES = 64 << 10


def aligned_size(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def allocate(nbytes: int, alignment: int = ALIGNMENT) -> np.ndarray:
    """`nbytes` uninitialised, aligned bytes."""
    block = np.empty(nbytes + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + nbytes]


class Recycler:
    """Gives a loop the memory that it has let go of, which is already paged in.

    It never holds more buffers than were in use at one time, and none once it is dropped.
    """

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque()

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, in which `allocate_each` draws on this."""
        token = _recycler.set(self)
        try:
            return fn(*args)
        finally:
            _recycler.reset(token)

    def take(self, nbytes: int) -> np.ndarray:
        for _ in range(count := len(self._free)):
            if nbytes <= len(block := self._free.popleft()) <= nbytes * 5 // 4:
                break
            self._free.append(block)
        else:
            if count:
                self._free.popleft()
            block = allocate(nbytes)
        # Views refer to this array and not to the block, so it dies with the last of them.
        buffer = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(buffer, Recycler._keep, weakref.ref(self), block).atexit = False
        return buffer

    @staticmethod
    def _keep(recycler: "weakref.ref[Recycler]", block: np.ndarray) -> None:
        if (alive := recycler()) is not None:
            alive._free.append(block)


_recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def allocate_each(sizes: Sequence[int]) -> list[np.ndarray]:
    """As `allocate`, for each size. Each buffer is freed by itself.

    Touching fresh memory in pages of 4 KiB costs more than copying to it, so buffers that are too
    small for a huge page of their own are cut from a mapping that has them.
    """
    pages = [size + -size % mmap.PAGESIZE if size >= _MAPPED_BYTES else 0 for size in sizes]
    if (recycler := _recycler.get()) is not None:
        pairs = zip(sizes, pages, strict=True)
        return [recycler.take(size) if length else allocate(size) for size, length in pairs]
    if sum(pages) < HUGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return list(map(allocate, sizes))
    mapping = mmap.mmap(-1, sum(pages) + -sum(pages) % _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, sum(pages) // _HUGE_PAGE * _HUGE_PAGE)
    buffers, start = [], 0
    for size, length in zip(sizes, pages, strict=True):
        buffers.append(np.frombuffer(mapping, np.uint8, size, start) if length else allocate(size))
        if length:
            freeing = weakref.finalize(
                buffers[-1], mapping.madvise, mmap.MADV_DONTNEED, start, length
            )
            freeing.atexit = False
        start += length
    return buffers


def return_freed_memory() -> None:
    """glibc keeps what other threads have freed, each in its own arena."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of `array` in row-major order: a view if it already lies that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def cast_into(target: np.ndarray, source: np.ndarray, name: str) -> None:
    """Writes `source` into `target`, rounding if need be. A value out of range raises."""
    if source.dtype.kind == "c" and target.dtype.kind != "c":
        raise TypeError(f"{name} is complex, and {target.dtype} has no room for half of it")
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(target, source, casting="unsafe")
        if source.dtype == target.dtype:
            return
        if not jnp.issubdtype(target.dtype, jnp.inexact):
            intact = np.can_cast(source.dtype, target.dtype) or np.array_equal(target, source)
        elif (lost := ~np.isfinite(target)).any():  # some types have NaN but no infinity
            new, old = (values[lost].astype(complex) for values in (target, source))
            intact = np.array_equal(new, old, equal_nan=True)
        elif target.dtype.kind == "V" and jax.dtypes.itemsize_bits(target.dtype) < 8:  # saturates
            intact = bool((abs(source) <= 1.125 * float(jnp.finfo(target.dtype).max)).all())
        else:
            intact = True
    if not intact:
        raise OverflowError(
            f"{name} holds {source.dtype} values that do not fit in {target.dtype}: "
            f"keep a wider dtype{' (in JAX, with jax_enable_x64)' * (source.itemsize >= 8)}"
        )


class Memory:
    """Bytes in host memory, read the way a `File` is."""

    __slots__ = "__weakref__", "data"
    tier: Literal["host"] = "host"

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]
