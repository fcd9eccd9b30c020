"""Reading around the page cache, for files that do not stay in it. Linux only.

A model larger than RAM is read in a cycle, which evicts every page just before its next use.
Filling the cache then only costs processor time, and pushes out what does fit.
"""

import os
import threading
import weakref

import numpy as np

from jaxcache.memory.buffers import allocate

_BLOCK = 4096  # direct reads start and end at a multiple of the device's block size
# One huge page, which NumPy asks for on blocks of twice this: the disk fills it in one request.
_SCRATCH_BYTES = 2 << 20
_SMALLEST_READ = 64 << 10

# A range found evicted is read around the cache this often, then through it: there may be room now.
_DIRECT_READS = 30


class UncachedReader:
    """Takes over those reads of an open file that keep missing the page cache."""

    _local = threading.local()  # one scratch buffer for each thread, however many files it reads

    def __init__(self, descriptor: int) -> None:
        """Raises `OSError` if the file system has no direct reads."""
        self._cached = descriptor
        self._direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
        weakref.finalize(self, os.close, self._direct).atexit = False
        self._direct_reads_left: dict[int, int] = {}  # by a range's start, in smallest reads

    def read_into(self, buffer: np.ndarray, offset: int) -> int:
        """Fills `buffer` if that is best done around the cache. Returns the bytes filled."""
        if len(buffer) < _SMALLEST_READ or not self._goes_direct(offset, len(buffer)):
            return 0
        if not hasattr(self._local, "scratch"):
            self._local.scratch = allocate(_SCRATCH_BYTES, alignment=_SCRATCH_BYTES)
        filled = 0
        while filled < len(buffer):
            skipped = (offset + filled) % _BLOCK
            blocks = -(-(skipped + len(buffer) - filled) // _BLOCK)
            scratch = self._local.scratch[: blocks * _BLOCK]
            count = os.preadv(self._direct, [scratch.data], offset + filled - skipped)
            if not len(part := scratch[skipped:count][: len(buffer) - filled]):
                break
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def forget(self, offset: int, nbytes: int) -> None:
        for key in range(offset // _SMALLEST_READ, (offset + nbytes) // _SMALLEST_READ):
            self._direct_reads_left.pop(key, None)

    def _goes_direct(self, offset: int, nbytes: int) -> bool:
        left = self._direct_reads_left.get(key := offset // _SMALLEST_READ)
        if left == 0 and not self._is_cached(offset + nbytes // 2):
            left = _DIRECT_READS + 1
        # The first read of a range, and the last of a direct spell, go through the cache.
        self._direct_reads_left[key] = left = max((left or 0) - 1, 0)
        return left > 0

    def _is_cached(self, offset: int) -> bool:
        try:
            os.preadv(self._cached, [bytearray(1)], offset, os.RWF_NOWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # or the file system cannot tell
        return True
