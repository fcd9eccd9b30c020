"""Files that arrays lie in: read in place by any thread, and private spill files."""

import contextlib
import errno
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

import numpy as np
import platformdirs

from jaxcache.memory.uncached import UncachedReader

Directory = str | os.PathLike[str] | None


class File:
    """An open, read-only file. It closes with its last reference.

    Reads are positional, never mapped: a mapped file that shrinks kills the process with SIGBUS.
    Holding the descriptor keeps the bytes readable if the name is removed or given to another file.
    """

    tier: Literal["disk"] = "disk"

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._version = self._current_version()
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
        if filled < len(buffer) or self._current_version() != self._version:
            raise OSError(f"{self.name} was changed or truncated while in use: load it again")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str:
        raise TypeError(f"arrays that lie in {self.name} cannot be pickled: onload them first")


def cache_directory() -> Path:
    """Where jaxcache keeps files. Not the temporary folder, which may be RAM."""
    return Path(os.environ.get("JAXCACHE_DIR") or platformdirs.user_cache_dir("jaxcache"))


def spill(chunks: Iterable[np.ndarray], directory: Directory = None) -> File:
    """A new file holding `chunks` end to end. It has no name, so a kill leaves nothing."""
    folder = cache_directory() if directory is None else Path(directory)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(chunk.data for chunk in chunks)
            file.flush()
            return File(os.dup(file.fileno()), f"a spill file in {folder}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = "free some space, or choose another with directory= or JAXCACHE_DIR"
        raise OSError(error.errno, f"no room to offload to {folder}: {advice}") from None
