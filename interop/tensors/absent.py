"""What a module's tensor becomes while its values lie on disk."""

from typing import Any

import torch

from interop.tensors.dtypes import torch_dtype
from interop.tensors.framework import CPU, rebind
from jaxcache.memory.stored import Stored

_ABOUT_SHAPE = {"shape", "size", "numel", "nelement", "ndim", "dim", "nbytes", "__len__"}
_HARMLESS = {
    *("dtype", "itemsize", "element_size", "is_floating_point", "is_complex", "layout"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_inference", "_version"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn"),
}


class Absent(torch.Tensor):
    """Tells its shape and dtype, and refuses all else.

    A merely empty tensor would be saved, cast or trained without a word, and the values be lost.
    """

    stored: Stored
    complaint: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_property else func.__name__
        tensor = _first_absent([args, list((kwargs or {}).values())])
        if name in _ABOUT_SHAPE:
            like = torch.empty(tensor.stored.shape, dtype=tensor.dtype, device="meta")
            return func(like, *args[1:], **kwargs or {})
        if name not in _HARMLESS:
            raise RuntimeError(tensor.complaint)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.stored)


class AbsentParameter(Absent, torch.nn.Parameter):
    pass


def make_absent(tensor: Any, stored: Stored, complaint: str) -> None:
    make_present(tensor, torch.empty(0, dtype=torch_dtype(stored.dtype), device=CPU))
    tensor.stored, tensor.complaint = stored, complaint
    tensor.__class__ = AbsentParameter if isinstance(tensor, torch.nn.Parameter) else Absent


def make_present(tensor: Any, data: torch.Tensor) -> None:
    if isinstance(tensor, Absent):
        del tensor.stored, tensor.complaint
        plain: Any = torch.nn.Parameter if type(tensor) is AbsentParameter else torch.Tensor
        tensor.__class__ = plain
    rebind(tensor, data)


def _first_absent(items: Any) -> Any:
    for item in items:
        found = _first_absent(item) if isinstance(item, list | tuple) else item
        if isinstance(found, Absent):
            return found
    return None
