"""Keeping Python's garbage collector out of work that makes many objects and frees few."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """With torch and flax imported, each full search for garbage takes 0.3 s."""
    if not gc.isenabled():  # perhaps by another thread, which will turn it on again
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
