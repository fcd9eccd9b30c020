"""While a module is traced, each way that it has to hide from autograd becomes a `detach`."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from interop.functions.detaching import with_gradient_of

# These change a tensor object and not its elements, so an alias cannot stand in for it.
_ON_THE_OBJECT = (
    *("__set__", "as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_"),
    *("squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
)
_get_data_attr = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
_DATA: Any = torch._C.TensorBase.__dict__["data"]


class GradMode(TorchFunctionMode):
    """Export's own record of `no_grad` misses what C++ switches, so each call is asked instead."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: list[tuple[Any, Any]] = []

    def current(self, x: Any) -> Any:
        """`x`, or what it has stood for since an assignment to its `data`."""
        return _swapped(x, self._assigned)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # in a `cond`, whose branches are run again
            return func(*args, **kwargs)
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if name in ("__get__", "__set__") and func.__self__ is _DATA:
            return self._data(*args)
        if func is torch.ops.higher_order.cond:
            args = (args[0], *map(self._around, args[1:3]), *args[3:])
        if self._assigned:
            args, kwargs = tree_map(self.current, (args, kwargs))
        if has_gradients() or name in _ON_THE_OBJECT:
            return func(*args, **kwargs)
        aliases = [(x, x.detach()) for x in tree_leaves((args, kwargs)) if is_inexact(x)]
        if not aliases:
            return func(*args, **kwargs)
        args, kwargs = tree_map(lambda x: _swapped(x, aliases), (args, kwargs))
        # A call that returns its operand, as one in place does, leaves it its gradient.
        return _swapped(func(*args, **kwargs), [(alias, x) for x, alias in aliases])

    def _around(self, branch: Any) -> Any:
        if isinstance(branch, torch.fx.GraphModule):  # Dynamo reads `data` unseen by any mode.
            for node in branch.graph.find_nodes(op="call_function", target=_get_data_attr):
                node.target = torch.detach
            branch.recompile()

        def run(*operands: Any) -> Any:
            with self:
                return branch(*operands)

        return run

    def _data(self, x: torch.Tensor, new: torch.Tensor | None = None) -> Any:
        if new is None:
            return self.current(x).detach()
        if (new.shape, new.dtype) != (x.shape, x.dtype):
            raise NotImplementedError("the module gives a tensor `data` of another shape or dtype")
        self._assigned.insert(0, (x, with_gradient_of(self.current(new), self.current(x))))
        return None


def has_gradients() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.dtype.is_floating_point or x.dtype.is_complex)


def _swapped(x: Any, pairs: list[tuple[Any, Any]]) -> Any:
    if isinstance(x, torch.Tensor):
        for old, new in pairs:
            if x is old:
                return new
    return x
