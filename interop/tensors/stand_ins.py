"""Changing what a tensor is while it stays the same object: its data, and for a time its class."""

from collections.abc import Callable
from typing import Any

import torch

_ABOUT_SHAPE = {"shape", "size", "numel", "nelement", "ndim", "dim", "nbytes", "__len__"}
_HARMLESS = {
    *("dtype", "itemsize", "element_size", "is_floating_point", "is_complex", "layout"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_inference", "_version"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn"),
}


class Guarded(torch.Tensor):
    """A tensor that calls `on_use` before anything reads or writes its values.

    That either raises, or makes the tensor an ordinary one.
    """

    on_use: Callable[[], object]
    true_shape: tuple[int, ...]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_property else func.__name__
        if name in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        tensor = _first_guarded([args, list((kwargs or {}).values())])
        if name in _ABOUT_SHAPE:
            like = torch.empty(tensor.true_shape, dtype=tensor.dtype, device="meta")
            return func(like, *args[1:], **kwargs or {})
        tensor.on_use()
        return func(*args, **kwargs or {})

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<an offloaded {self.dtype} tensor of shape {tuple(self.true_shape)}>"


class _GuardedParameter(Guarded, torch.nn.Parameter):
    pass


def guard(tensor: Any, on_use: Callable[[], object], shape: tuple[int, ...]) -> None:
    tensor.on_use, tensor.true_shape = on_use, shape
    tensor.__class__ = _GuardedParameter if isinstance(tensor, torch.nn.Parameter) else Guarded


def unguard(tensor: Any) -> None:
    if type(tensor) in (Guarded, _GuardedParameter):
        del tensor.on_use, tensor.true_shape
        tensor.__class__ = torch.nn.Parameter if type(tensor) is _GuardedParameter else torch.Tensor


def make_absent(tensor: torch.Tensor, complaint: str) -> None:
    """Frees the values. A merely empty tensor would be summed, saved or cast without a word."""

    def refuse() -> None:
        raise RuntimeError(complaint)

    shape = tensor.shape
    with torch.inference_mode(False):
        rebind(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu"))
    guard(tensor, refuse, shape)


def rebind(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Makes `tensor` an ordinary one, and a view of what `data` is."""
    unguard(tensor)
    # An inference tensor stops working when it is given ordinary data.
    if tensor.is_inference():
        with torch.inference_mode():
            place = data.untyped_storage(), data.storage_offset(), data.shape, data.stride()
            data = torch.empty(0, dtype=data.dtype, device=data.device).set_(*place)
    tensor.data = data


def _first_guarded(items: Any) -> Any:
    for item in items:
        found = _first_guarded(item) if isinstance(item, list | tuple) else item
        if isinstance(found, Guarded):
            return found
    return None
