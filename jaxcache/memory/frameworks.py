"""The extension point for arrays that are not JAX's. NumPy is built in; `interop` adds torch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from jaxcache.memory.stored import Storage, Stored


class Span(NamedTuple):
    """Consecutive bytes of a storage."""

    storage: "Storage"
    start: int
    nbytes: int


class Window(NamedTuple):
    """A part of a buffer, and the arrays in it, each with the offset of its first element."""

    start: int
    stop: int
    arrays: list[tuple[int, "Stored"]]


class Framework(Protocol):
    """The protocol for reading and making one library's arrays: strided views of bytes."""

    array_type: type

    def device(self, to: Any) -> Any:
        """The device that `onload(value, to)` means, or None if `to` is not one of this library."""

    def refusal(self, array: Any) -> str | None:
        """If `array` is more than its bytes, what it is, as in "a sparse tensor"."""

    def describe(self, array: Any) -> "Stored":
        """`array` where it lies, uncopied. Views of the same memory have equal storages."""

    def compact(self, array: Any) -> Any:
        """A copy of `array` with no gaps, and its axes in the same order."""

    def adapt(self, array: "Stored") -> "Stored":
        """`array`, of any origin, with a dtype and strides that this library has."""

    def host_buffer(self, nbytes: int, device: Any) -> np.ndarray:
        """Uninitialised, aligned bytes that `device` reads and writes fast."""

    def load(self, spans: Sequence[Span], device: Any) -> list[Any]:
        """A new flat array of bytes on `device` for each span."""

    def views(self, buffer: Any, windows: Sequence[Window]) -> list[Any]:
        """The arrays of each window on a buffer from `load`, in order."""

    def release(self, array: Any) -> None:
        """Makes `array` let go of its device memory."""

    def settings(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """What makes another thread work as this one does now."""


_registry: dict[str, Callable[[], Framework]] = {}


def register_framework(module: str, load: Callable[[], Framework]) -> None:
    """Makes every function that takes a nested value accept the arrays of the library `module`.

    `load` is called once, and not before that module has been imported.
    """
    _registry[module] = functools.cache(load)


def frameworks() -> list[Framework]:
    """The registered frameworks that a value could hold arrays of."""
    return [load() for module, load in _registry.items() if sys.modules.get(module)]


def framework_of(array: Any) -> Framework | None:
    """The framework that `array` belongs to, unless it is JAX's or is stored."""
    for framework in frameworks():
        if isinstance(array, framework.array_type):
            return framework
    return None
