"""A module as a graph of the operators that have lowerings."""

import contextlib
import functools
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from interop.functions.detaching import separate_detached
from interop.functions.interpreter import own_line

_aten = torch.ops.aten
# Core operators that export leaves whole, and that torch can also write in simpler ones.
DECOMPOSED = (_aten.grid_sampler_2d.default, _aten.col2im.default)


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._call(*tensors)


def export(
    module: torch.nn.Module,
    call: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    dynamic: Sequence[dict[int, Any]],
    kept: Collection[Any],
) -> Any:
    """The program of `call`, which runs `module` on `tensors`. The `kept` operators stay whole."""
    with _plain_errors(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from torch's own use of its pytrees
        warnings.filterwarnings("ignore", "The tensor attribute")  # `Program` looks into those
        options = {"dynamic_shapes": (tuple(dynamic),) if any(dynamic) else None, "strict": False}
        program = torch.export.export(_Flat(module, call), tuple(tensors), **options)  # type: ignore[arg-type]
        separate_detached(program.graph_module)
        with torch.no_grad():  # or autograd would refuse some writes to what was detached
            return program.run_decompositions(decompositions(kept))


def decompositions(kept: Collection[Any]) -> dict[Any, Any]:
    return {operator: fn for operator, fn in _all_decompositions().items() if operator not in kept}


@functools.cache
def _all_decompositions() -> dict[Any, Any]:
    table: dict[Any, Any] = (
        torch.export.default_decompositions().materialize() | get_decompositions(DECOMPOSED)
    )
    return {operator: fn for operator, fn in table.items() if operator.namespace == "aten"}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except GuardOnDataDependentSymNode as error:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [(x.filename, x.lineno, x.line) for x in stack if x.line]
        raise NotImplementedError(
            "the module takes a branch or a size that depends on values, which JAX does not have "
            f"yet. Use torch.where or torch.cond at {own_line(frames)}"
        ) from error
    except Exception as error:
        if "Constraints violated" not in str(error):
            raise
        axes = re.findall(r"\[(\d+)\]\.size\(\)\[(\d+)\]", str(error))
        names = ", ".join(dict.fromkeys(f"axis {axis} of array {i}" for i, axis in axes))
        raise ValueError(
            f"the module fixes the length of {names or 'an axis'}, as a weight or a loop does: "
            "leave it out of dynamic=, and convert once for each length"
        ) from error
