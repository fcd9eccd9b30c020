"""torch as a `jc.Framework`."""

import contextlib
import ctypes
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
import torch

from interop.tensors import cuda
from interop.tensors.dtypes import is_narrow, numpy_dtype, torch_dtype
from interop.tensors.stand_ins import make_absent
from jaxcache.memory.buffers import HUGE_BYTES, allocate, allocate_each
from jaxcache.memory.frameworks import Span, Window
from jaxcache.memory.layout import Layout
from jaxcache.memory.snapshots import row_major
from jaxcache.memory.stored import Origin, Stored, Tier
from jaxcache.memory.threads import read_spans

CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class _LiveStorage:
    storage: torch.UntypedStorage
    tier: Tier

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        if self.tier == "host":
            ctypes.memmove(buffer.ctypes.data, self.storage.data_ptr() + offset, len(buffer))
        elif len(buffer):
            source = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
            torch.from_numpy(buffer).copy_(source.set_(self.storage, offset, (len(buffer),), (1,)))


@final
class Torch:
    array_type: type = torch.Tensor

    def device(self, to: Any) -> torch.device | None:
        if not isinstance(to, torch.device):
            return None
        if to.type == "meta":
            raise ValueError("the meta device holds no values: onload to another")
        return torch.empty(0, device=to).device  # with its index

    def refusal(self, tensor: torch.Tensor) -> str | None:
        if tensor.is_meta:
            return "a meta tensor"
        if tensor.is_nested:
            return "a nested tensor"
        if tensor.layout != torch.strided:
            return f"a sparse tensor ({tensor.layout})"
        if tensor.is_quantized:
            return "a quantized tensor"
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"a {type(tensor).__name__}, a subclass of Tensor"
        layout, first = layout_of(tensor), tensor.storage_offset() * tensor.itemsize
        if layout.nbytes and tensor.untyped_storage().nbytes() < first + layout.high:
            return "a tensor whose storage was freed"
        return None

    def describe(self, tensor: torch.Tensor) -> Stored:
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        storage = _LiveStorage(tensor.untyped_storage(), "host" if tensor.is_cpu else "device")
        layout, dtype = layout_of(tensor), numpy_dtype(tensor.dtype)
        offset, origin = int(tensor.storage_offset()) * dtype.itemsize, _origin(tensor.device)
        return Stored(storage, offset, layout.shape, dtype, dtype, origin, layout.strides)

    def compact(self, tensor: torch.Tensor) -> torch.Tensor:
        return copyable(tensor.detach()).clone().view(tensor.dtype)

    def adapt(self, array: Stored) -> Stored:
        if array.origin.key_dtype is not None:
            raise TypeError(f"{array.name} is a PRNG key, which torch has not: take its key_data")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if torch_dtype(array.dtype) is None:
            raise TypeError(f"{array.name} has dtype {array.dtype}, which torch has not")
        if is_narrow(array.dtype) and array.origin.framework is not self:
            # NumPy leaves the spare bits zero, and torch's kernels expect the sign in them.
            widened = row_major(array.astype(np.int8))
            return dataclasses.replace(widened, dtype=array.dtype, encoding=array.dtype)
        itemsize = array.encoding.itemsize
        if any(stride < 0 or stride % itemsize for stride in array.layout.strides):
            return row_major(array)
        # Views of one storage must be whole elements apart.
        return row_major(array) if array.origin.framework and array.offset % itemsize else array

    def host_buffer(self, nbytes: int, device: torch.device) -> np.ndarray:
        return cuda.pinned(nbytes) if device.type == "cuda" else allocate(nbytes, 256)

    def load(self, spans: Sequence[Span], device: torch.device) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            buffers = [_new_bytes(span.nbytes, device) for span in spans]
        if device.type == "cpu":
            read_spans(spans, map(_bytes_of, buffers))
        elif device.type == "cuda":
            cuda.upload(spans, buffers, device)
        else:
            for span, buffer in zip(spans, buffers, strict=True):
                buffer.copy_(self.load([span], CPU)[0])
        return buffers

    def views(self, buffer: torch.Tensor, windows: Sequence[Window]) -> list[torch.Tensor]:
        whole, device, tensors = buffer.untyped_storage(), buffer.device, []
        with torch.inference_mode(False):
            for start, stop, arrays in windows:
                # A storage of its own, so that it is saved, and its changes are counted, alone.
                storage = whole if len(windows) == 1 else whole[start:stop]
                for offset, array in arrays:
                    dtype, size, strides = _in_elements(array.dtype, array.shape, array.strides)
                    if start == stop:  # and one that can grow, as an observer's statistics do
                        tensor = torch.empty_strided(
                            array.shape, strides, dtype=dtype, device=device
                        )
                    else:
                        tensor = torch.empty(0, dtype=dtype, device=device)
                        tensor.set_(storage, offset // size, array.shape, strides)
                    tensors.append(tensor)
        return tensors

    def release(self, tensor: torch.Tensor) -> None:
        make_absent(tensor, "this tensor was freed when its stage's block ended: clone it inside")

    def settings(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        if not torch.cuda.is_initialized():
            return contextlib.nullcontext
        return functools.partial(torch.cuda.stream, torch.cuda.current_stream())

    def __reduce__(self) -> str:
        return "TORCH"


TORCH = Torch()


def layout_of(tensor: torch.Tensor) -> Layout:
    return _layout(tensor.shape, tensor.stride(), tensor.itemsize)


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """A view of `tensor` that torch has kernels for: it has none for types such as int4."""
    is_opaque = tensor.itemsize == 1 and tensor.dtype != torch.bool
    return tensor.view(torch.uint8) if is_opaque else tensor


def _new_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    # torch's memory faults in small pages, three times slower to fill; but only it can be resized.
    if device.type == "cpu" and nbytes >= HUGE_BYTES:
        return torch.from_numpy(allocate_each([nbytes])[0])
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _bytes_of(buffer: torch.Tensor) -> np.ndarray:
    """As `buffer.numpy()`, which would forbid the storage ever to grow."""
    if not len(buffer):
        return np.empty(0, np.uint8)
    described = {"shape": (len(buffer),), "typestr": "|u1", "data": (buffer.data_ptr(), False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=described))


@functools.lru_cache(4096)
def _in_elements(dtype: np.dtype, shape: Any, strides: Any) -> tuple[torch.dtype, int, list[int]]:
    size = dtype.itemsize
    return (
        torch_dtype(dtype),
        size,
        [step // size for step in Layout.of(shape, strides, size).strides],
    )


@functools.lru_cache(4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], itemsize: int) -> Layout:
    return Layout.of(tuple(shape), tuple(stride * itemsize for stride in strides), itemsize)


@functools.cache
def _origin(device: torch.device) -> Origin:
    return Origin(TORCH, device)
