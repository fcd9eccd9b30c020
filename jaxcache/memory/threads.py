"""Threads that read arrays."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxcache.memory.frameworks import Span, frameworks
from jaxcache.memory.interrupts import stop_if, uninterrupted
from jaxcache.memory.stored import PIECE_BYTES

P = ParamSpec("P")
R = TypeVar("R")

_READERS = min(max(os.cpu_count() or 1, 2), 8)
_IDLE_SECONDS = 0.05


def reader_pool() -> ThreadPoolExecutor:
    """Enough threads to keep an SSD's queue full. They end when the pool is dropped."""
    return ThreadPoolExecutor(_READERS, thread_name_prefix="jaxcache-read")


def run_reads(reads: Sequence[Callable[[], Any]], nbytes: int) -> None:
    """Runs `reads`, which copy `nbytes` in all, in as many threads as that is worth."""
    remaining = iter(reads)

    def drain(interrupts: list[BaseException]) -> None:
        try:
            for read in remaining:
                stop_if(interrupts)
                read()
        finally:  # After an error or an interrupt, the other threads find nothing left.
            for _ in remaining:
                pass

    helpers = min(_READERS, len(reads), nbytes // PIECE_BYTES) - 1
    if helpers < 1:
        return drain([])
    # No thread may outlive the call: its caller then frees the memory or closes the file.
    with uninterrupted() as interrupts, reader_pool() as pool:
        started = [pool.submit(drain, interrupts) for _ in range(helpers)]
        drain(interrupts)
    for helper in started:
        helper.result()
    return None


def read_spans(spans: Iterable[Span], buffers: Iterable[np.ndarray]) -> None:
    """Fills each buffer with its span."""
    reads, total = [], 0
    for (storage, start, nbytes), buffer in zip(spans, buffers, strict=True):
        # A device is read in this thread, behind the work that this thread gave it.
        if storage.tier == "device" or nbytes < 64 << 10:
            storage.read_into(buffer, start)
            continue
        total += nbytes
        for first in range(0, nbytes, PIECE_BYTES):
            piece = buffer[first : first + PIECE_BYTES]
            reads.append(functools.partial(storage.read_into, piece, start + first))
    run_reads(reads, total)


def with_current_settings(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, made to place and type arrays as this thread does: such settings are per thread."""
    settings: list[Callable[[], Any]] = [
        functools.partial(jax.enable_x64, jax.enable_x64.value),
        functools.partial(jax.default_device, jax.default_device.value),
        *(framework.settings() for framework in frameworks()),
    ]

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            return fn(*args, **kwargs)

    return call


class Prefetcher:
    """Makes calls in order, in a thread that ends soon after them even if nobody closes it.

    Submit them, and wait for them, `uninterrupted`.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls: deque[tuple[Future[Any], Callable[[], Any]] | None] = deque()
        self._thread: threading.Thread | None = None

    def submit(self, fn: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        with self._changed:
            self._calls.append((future, with_current_settings(fn)))
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="jaxcache-prefetch")
                self._thread.start()
        return future

    def close(self) -> None:
        """Drops the calls that have not begun, and waits for the thread to end."""
        with uninterrupted(), self._changed:
            thread = self._thread
            self._calls = deque([None] if thread else [])
            self._changed.notify()
        # The garbage collector may close an abandoned loop from any thread, this one too.
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _work(self) -> None:
        while self._make_next_call():
            pass

    def _make_next_call(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._calls, _IDLE_SECONDS)
            if not self._calls or (call := self._calls.popleft()) is None:
                self._thread = None
                return False
        future, fn = call
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(fn())
            except BaseException as error:
                future.set_exception(error)
        return True
