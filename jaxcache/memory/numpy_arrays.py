"""NumPy as a `Framework`."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from jaxcache.memory.buffers import allocate_each
from jaxcache.memory.frameworks import Span, Window, register_framework
from jaxcache.memory.stored import Origin, Stored, Tier
from jaxcache.memory.threads import read_spans


@dataclasses.dataclass(frozen=True)
class _AddressSpace:
    """This process's memory. Offsets are addresses, so views overlap whatever their `base`."""

    owner: np.ndarray = dataclasses.field(compare=False)
    tier: Tier = "host"

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        ctypes.memmove(buffer.ctypes.data, offset, len(buffer))


@final
class NumPy:
    array_type: type = np.ndarray

    def __init__(self) -> None:
        self._origin = Origin(self)

    def device(self, to: Any) -> None:
        return None

    def refusal(self, array: np.ndarray) -> str | None:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            return "a masked array"
        return "an array of objects" if array.dtype.hasobject else None

    def describe(self, array: np.ndarray) -> Stored:
        storage, address, dtype = _AddressSpace(array), array.ctypes.data, array.dtype
        return Stored(storage, address, array.shape, dtype, dtype, self._origin, array.strides)

    def compact(self, array: np.ndarray) -> np.ndarray:
        return np.array(array, order="K")

    def adapt(self, array: Stored) -> Stored:
        return array

    def host_buffer(self, nbytes: int, device: None) -> np.ndarray:
        return allocate_each([nbytes])[0]

    def load(self, spans: Sequence[Span], device: None) -> list[np.ndarray]:
        buffers = allocate_each([span.nbytes for span in spans])
        read_spans(spans, buffers)
        return buffers

    def views(self, buffer: np.ndarray, windows: Sequence[Window]) -> list[np.ndarray]:
        return [
            array.layout.over(buffer, start + offset, array.dtype)
            for start, _, arrays in windows
            for offset, array in arrays
        ]

    def release(self, array: np.ndarray) -> None:
        pass

    def settings(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return contextlib.nullcontext

    def __reduce__(self) -> str:
        return "NUMPY"


NUMPY = NumPy()
register_framework("numpy", lambda: NUMPY)
