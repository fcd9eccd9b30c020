"""Threads that fetch a stage's arrays into one reused buffer while the stage before computes."""

import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np

from jaxcache.memory.buffers import Memory, aligned_size, allocate
from jaxcache.memory.jax_arrays import put_on
from jaxcache.memory.snapshots import row_major
from jaxcache.memory.stored import Stored
from jaxcache.memory.threads import reader_pool, with_current_settings
from jaxcache.memory.tiers import in_tier
from jaxcache.memory.transfers import adopt
from jaxcache.streaming.host_slices import Request, bring

_bring = jax.jit(bring, static_argnums=1)

Task = Callable[[], Any]


@dataclasses.dataclass(eq=False)
class Lease:
    """A stage's hold on part of the buffer, from its first read until it has been computed."""

    span: range
    reads: list[futures.Future[Any]]
    results: list[Task]
    done: Any = None  # an array that becomes ready when the stage has run
    abandoned: bool = False  # the stage will never run

    def arrays(self) -> list[Any]:
        """The fetched arrays, once they have all arrived."""
        for read in self.reads:
            read.result()
        arrays = [result() for result in self.results]
        self.reads, self.results = [], []
        return arrays

    def is_over(self) -> bool:
        if self.done is None:
            return self.abandoned and all(read.done() for read in self.reads)
        return self.done.is_ready()

    def wait(self) -> None:
        futures.wait(self.reads)
        if self.done is not None:
            # A stage that failed has let go too. Its error belongs to whoever reads its results.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self.done.block_until_ready()


class ReadAhead:
    """Stages take the buffer's two ends in turn, so any two that fit together never collide.

    On CPU, XLA computes straight from the buffer. Reusing it spares the page faults of fresh
    memory, which cost more than a read from the page cache.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held by the call that is using the buffer
        self._begin()

    def _begin(self) -> None:
        self._pool = reader_pool()
        self._buffer = allocate(0)
        self._leases: list[Lease] = []
        self._from_top = False
        self._kept: tuple[list[Any], Lease] | None = None

    def reset(self) -> None:
        """Lets go of what a failed call left: threads, the buffer, and reads with their files."""
        pool = self._pool
        self._begin()
        pool.shutdown()

    def reserve(self, nbytes: int) -> None:
        """Makes the buffer `nbytes` long, as a plan's window requires."""
        if len(self._buffer) != nbytes:
            for lease in self._leases:
                lease.wait()
            self._leases, self._kept, self._buffer = [], None, allocate(nbytes)

    def keep(self, purpose: list[Any], lease: Lease) -> None:
        """Holds the latest lease for a later `claim` that gives these same objects."""
        self._kept = list(map(weakref.ref, purpose)), lease

    def claim(self, purpose: list[Any]) -> Lease | None:
        kept, self._kept = self._kept, None
        return (
            kept[1] if kept and [id(ref()) for ref in kept[0]] == list(map(id, purpose)) else None
        )

    def start(self, requests: list[Request], shapes: list[tuple[int, ...]]) -> Lease:
        self._kept = None
        sizes = [
            aligned_size(math.prod(shape) * request.array.dtype.itemsize)
            for request, shape in zip(requests, shapes, strict=True)
        ]
        first = len(self._buffer) - sum(sizes) if self._from_top else 0
        self._from_top = not self._from_top
        lease = Lease(range(first, first + sum(sizes)), [], [])
        blockers = [
            other
            for other in self._leases
            if other.span.start < lease.span.stop and lease.span.start < other.span.stop
        ]
        for blocker in blockers:
            blocker.abandoned = blocker.done is None
        self._leases = [other for other in self._leases if not other.is_over()] + [lease]

        def submit(task: Task) -> futures.Future[Any]:
            def when_free() -> Any:
                for blocker in blockers:
                    blocker.wait()
                return task()

            lease.reads.append(self._pool.submit(when_free))
            return lease.reads[-1]

        for request, shape, size in zip(requests, shapes, sizes, strict=True):
            if isinstance(request.array, Stored):
                part = _locate(request, shape)
                buffer = self._buffer[first : first + part.nbytes]
                for task in _reads(request, part, buffer):
                    submit(task)
                # A lease may be kept for the next call, and must not keep the file open.
                lease.results.append(functools.partial(_adopt, part.at(Memory(buffer), 0), buffer))
            else:
                copy = functools.partial(with_current_settings(_from_host), request, shape)
                lease.results.append(submit(copy).result)
            first += size
        return lease


def _locate(request: Request, shape: tuple[int, ...]) -> Stored:
    """The requested part of a stored array. For a list of rows, only its shape is right."""
    array, indices, start = request
    for i in indices:
        array = array.row(min(max(i, 0), array.shape[0] - 1))
    if start is None:
        return array
    first = 0 if np.ndim(start) else int(start)
    return array.rows(min(max(first, 0), array.shape[0] - shape[0]), shape[0])


def _reads(request: Request, part: Stored, buffer: np.ndarray) -> list[Task]:
    if np.ndim(request.start):
        table = _locate(request._replace(start=None), ())
        return [functools.partial(_read_rows, table, request.start, buffer)]
    return part.reads(buffer)


def _read_rows(table: Stored, numbers: Any, buffer: np.ndarray) -> None:
    rows = np.asarray(numbers).reshape(-1).tolist()
    width = table.size // table.shape[0]
    table.check_whole()
    if not table.layout.is_row_major:  # every row would read nearly all of it
        table = row_major(table)
    for row, target in zip(rows, buffer.reshape(len(rows), -1), strict=True):
        table.read_into(target, min(max(row, 0), table.shape[0] - 1) * width)


def _adopt(part: Stored, buffer: np.ndarray) -> Any:
    origin = dataclasses.replace(part.origin, device_layout=None)
    if origin.key_dtype is None and (origin.sharding is None or origin.sharding.num_devices == 1):
        return part.view(buffer)  # an executable takes NumPy arrays faster than `device_put` does
    read = dataclasses.replace(part, origin=origin), buffer, origin.sharding
    return adopt([read])[0].block_until_ready()


def _from_host(request: Request, shape: tuple[int, ...]) -> jax.Array:
    if request.start is None and not request.indices:
        return put_on(request.array, in_tier(request.array.sharding, "device"))
    return _bring(request, shape)
