"""Making Ctrl-C wait for a point at which it is safe to stop.

Python raises `KeyboardInterrupt` wherever the main thread is: between two renames, or with a lock
of `threading` taken and not yet guarded, which then stays taken.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[list[BaseException]]:
    """Holds a Ctrl-C back until the block ends. A second one is raised at once.

    Yields a list that gains what is held, so that long work can stop early.
    """
    held: list[BaseException] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield held
        return

    def hold(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interrupt:
            if held:
                raise
            held.append(interrupt)

    signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            raise held.pop() from None


def stop_if(held: list[BaseException]) -> None:
    """Ends the `uninterrupted` block that gave `held`, if a Ctrl-C is waiting."""
    if held:
        raise InterruptedError
