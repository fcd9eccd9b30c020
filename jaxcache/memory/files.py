"""Files that arrays lie in, read in place by any thread."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Literal, Self

import numpy as np

from jaxcache.memory.uncached import UncachedReader


class File:
    """An open, read-only file. It closes with its last reference.

    Reads are positional, never mapped: a mapped file that shrinks kills the process with SIGBUS.
    Holding the descriptor keeps the bytes readable if the name is removed or given to another file.
    """

    tier: Literal["disk"] = "disk"

    def __init__(self, descriptor: int, name: str, *, is_private: bool = False) -> None:
        """Any change to the file is an error, unless it `is_private` to this process."""
        self.name = name
        self._descriptor = descriptor
        self._closing = weakref.finalize(self, os.close, descriptor)
        self._closing.atexit = False  # Other exit handlers may still read it.
        self._version = None if is_private else self._current_version()
        self._uncached = None
        if sys.platform == "linux":
            # The kernel's own read-ahead would run on past each array, into ones not wanted.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            with contextlib.suppress(OSError):
                self._uncached = UncachedReader(descriptor)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        return cls(os.open(path, os.O_RDONLY), os.fspath(path))

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        """Fills `buffer`, a flat array of bytes, from `offset` on."""
        filled = self._uncached.read_into(buffer, offset) if self._uncached else 0
        while filled < len(buffer):
            count = os.preadv(self._descriptor, [buffer[filled:].data], offset + filled)
            if count == 0:
                break
            filled += count
        if filled < len(buffer) or (self._version and self._current_version() != self._version):
            raise OSError(f"{self.name} was changed or truncated while in use: load it again")

    def read(self, offset: int, nbytes: int) -> bytes:
        self.read_into(buffer := np.empty(nbytes, np.uint8), offset)
        return buffer.tobytes()

    @property
    def size(self) -> int:
        return (self._version or self._current_version())[0]

    @property
    def is_open(self) -> bool:
        """False only for a finalizer, in a cycle of garbage: the descriptor may be another's."""
        return self._closing.alive

    def forget(self, offset: int, nbytes: int) -> None:
        """Notes that these bytes will not be read again."""
        if self._uncached:
            self._uncached.forget(offset, nbytes)

    def check_name(self) -> None:
        """Raises unless what was read by this file's name, since it was opened, came from it."""
        is_same = os.path.samestat(os.stat(self.name), os.fstat(self._descriptor))
        if not is_same or self._current_version() != self._version:
            raise OSError(f"{self.name} was replaced while it was being opened: load it again")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str:
        raise TypeError(f"arrays that lie in {self.name} cannot be pickled: onload them first")


def write_at(descriptor: int, data: np.ndarray, offset: int) -> Iterator[int]:
    """Writes `data`, a flat array of bytes, and yields the length of each part that is done."""
    while len(data):
        yield (count := os.pwrite(descriptor, data.data, offset))
        data, offset = data[count:], offset + count
