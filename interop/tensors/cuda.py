"""Fast transfers to a GPU: from pinned memory, on a stream beside the one that computes."""

import functools
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from jaxcache.memory.buffers import Memory, allocate
from jaxcache.memory.frameworks import Span
from jaxcache.memory.sizes import format_size
from jaxcache.memory.threads import read_spans

# torch's own pinned memory is rounded up to a power of two, and never returns to the system.
_LARGEST_FROM_TORCH = 256 << 10
_RELAY_BYTES = 32 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


def pinned(nbytes: int) -> np.ndarray:
    """Uninitialised bytes that a GPU reads and writes directly."""
    if nbytes <= _LARGEST_FROM_TORCH:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    # Whole pages are pinned, and no page may be pinned twice.
    pages = allocate(nbytes + -nbytes % mmap.PAGESIZE, mmap.PAGESIZE)
    runtime, address = torch.cuda.cudart(), pages.ctypes.data
    if (
        status := runtime.cudaHostRegister(address, len(pages), _PORTABLE)
    ) != runtime.cudaError.success:
        reason = runtime.cudaGetErrorString(status)
        raise MemoryError(f"cannot pin {format_size(nbytes)} more ({reason}): offload to 'disk'")
    weakref.finalize(pages.base, runtime.cudaHostUnregister, address).atexit = False
    return pages[:nbytes]


def upload(spans: Sequence[Span], buffers: Sequence[torch.Tensor], device: torch.device) -> None:
    """Fills each of `buffers`, which are new, with its span, and waits for that."""
    stream = _transfer_stream(device)
    # Work that is still queued may be using the memory that the buffers were given.
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            for span, buffer in zip(spans, buffers, strict=True):
                if isinstance(span.storage, Memory):
                    source = span.storage.data[span.start : span.start + span.nbytes]
                    if source.flags.writeable:
                        buffer.copy_(torch.from_numpy(source), non_blocking=True)
                        continue
                _relay(span, buffer)
    finally:
        stream.record_event().synchronize()


def _relay(span: Span, buffer: torch.Tensor) -> None:
    """Reads each piece into pinned memory while the one before is on its way."""
    before = None
    for first in range(0, span.nbytes, _RELAY_BYTES):
        nbytes = min(span.nbytes - first, _RELAY_BYTES)
        piece = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        read_spans([Span(span.storage, span.start + first, nbytes)], [piece.numpy()])
        if before is not None:
            before.synchronize()
        buffer[first : first + nbytes].copy_(piece, non_blocking=True)
        before = torch.cuda.current_stream().record_event()


@functools.cache
def _transfer_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
