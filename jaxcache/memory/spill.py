"""Spill files: nameless, so that they are private and a kill leaves nothing.

A nameless file must stay open, and a process may open only so many. So all that is spilled to one
folder shares a file, and each part is punched out of it when its last array goes.
"""

import contextlib
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import platformdirs

from jaxcache.memory.files import File, write_at
from jaxcache.memory.staging import NO_ROOM

Directory = str | os.PathLike[str] | None

# Where holes cannot be punched, space returns only when a whole file closes.
_FILE_BYTES = 16 << 30


def cache_directory() -> Path:
    """Where jaxcache keeps files. Not the temporary folder, which may be RAM."""
    return Path(os.environ.get("JAXCACHE_DIR") or platformdirs.user_cache_dir("jaxcache"))


class _SpillFile:
    def __init__(self, folder: str) -> None:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            self.descriptor = os.dup(file.fileno())
        self.folder = folder
        self.reader = File(self.descriptor, f"a spill file in {folder}", is_private=True)
        self.end = 0
        self.forked_below = 0

    def punch(self, start: int, nbytes: int) -> None:
        self.reader.forget(start, nbytes)
        # After a fork, the other process may still need the bytes.
        if hasattr(mmap, "MADV_REMOVE") and start >= self.forked_below and self.reader.is_open:
            with (
                contextlib.suppress(OSError, ValueError),  # no holes here, or nothing was written
                mmap.mmap(self.descriptor, nbytes, offset=start) as mapped,
            ):
                mapped.madvise(mmap.MADV_REMOVE)


class _OpenFiles:
    """The spill files that arrays still lie in. It keeps none of them open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: weakref.WeakSet[_SpillFile] = weakref.WeakSet()
        self._growing: weakref.WeakValueDictionary[str, _SpillFile] = weakref.WeakValueDictionary()
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._lock.release,
            after_in_child=self._in_child,
        )

    def reserve(self, folder: str, nbytes: int) -> tuple[_SpillFile, int]:
        with self._lock:
            file = self._growing.get(folder)
            if file is None or file.end >= _FILE_BYTES:
                file = self._growing[folder] = _SpillFile(folder)
                self._all.add(file)
            start = file.end
            file.end += nbytes + -nbytes % mmap.ALLOCATIONGRANULARITY
            return file, start

    def retire(self, folder: str) -> None:
        with self._lock:
            self._growing.pop(folder, None)

    def _before_fork(self) -> None:
        self._lock.acquire()
        for file in self._all:
            file.forked_below = file.end

    def _in_child(self) -> None:
        self._growing.clear()  # The parent goes on writing to them.
        self._lock.release()


_files = _OpenFiles()


class Extent:
    """Room for `nbytes` in a spill file. It is written once, and freed with its last reference."""

    __slots__ = "__weakref__", "_file", "_start", "_written"
    tier: Literal["disk"] = "disk"

    def __init__(self, nbytes: int, directory: Directory = None) -> None:
        self._written = 0
        folder = os.path.abspath(cache_directory() if directory is None else directory)
        with _naming_a_full_disk(folder):
            self._file, self._start = _files.reserve(folder, nbytes)

    def write(self, data: np.ndarray, offset: int = 0) -> None:
        """Puts `data`, a flat array of bytes, at `offset`."""
        with _naming_a_full_disk(self._file.folder):
            for count in write_at(self._file.descriptor, data, self._start + offset):
                offset += count
                self._written = max(self._written, offset)

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        # Padding after the last array was never written, and may lie past the end of the file.
        self._file.reader.read_into(buffer[: max(self._written - offset, 0)], self._start + offset)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # `__init__` may have been interrupted. At the very end, the modules may be gone.
        if getattr(self, "_written", 0) and not is_finalizing():
            self._file.punch(self._start, self._written)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        return self._file.reader.__reduce__()


@contextlib.contextmanager
def _naming_a_full_disk(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        _files.retire(folder)
        advice = "free some space, or choose another with directory= or JAXCACHE_DIR"
        raise OSError(error.errno, f"no room to offload to {folder}: {advice}") from None
