"""A module as a graph of the operators that have lowerings."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions

_aten = torch.ops.aten
# Core operators that export leaves whole, and that torch can also write in simpler ones.
DECOMPOSED = (_aten.grid_sampler_2d.default, _aten.col2im.default)


@torch.library.custom_op("jaxcache::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_stop_gradient.register_fake(lambda x: torch.empty_like(x))
STOP_GRADIENT = torch.ops.jaxcache.stop_gradient.default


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
    dynamic: Sequence[Collection[int]],
    kept: Collection[Any],
) -> Any:
    """The program of `call`, which runs `module` on `tensors`. The `kept` operators stay whole."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic)
    with _with_values(module), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from torch's own use of its pytrees
        warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")  # an LSTM's own
        options = {"dynamic_shapes": (shapes,) if any(dynamic) else None, "strict": False}
        program = torch.export.export(_Flat(module, call), tuple(tensors), **options)  # type: ignore[arg-type]
        _mark_detached(program.graph_module)
        return program.run_decompositions(decompositions(kept))


def decompositions(kept: Collection[Any]) -> dict[Any, Any]:
    return {operator: fn for operator, fn in _all_decompositions().items() if operator not in kept}


@functools.cache
def _all_decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize() | get_decompositions(DECOMPOSED)
    return {operator: fn for operator, fn in table.items() if operator.namespace == "aten"}


def _mark_detached(module: torch.fx.GraphModule) -> None:
    """Decomposing forgets both `detach` and `no_grad`, and gradients would flow through them."""
    graph, without_gradients = module.graph, torch.ops.higher_order.wrap_with_set_grad_enabled
    for node in list(graph.nodes):
        source = node.args[0] if node.op == "call_function" and node.args else None
        is_detached = node.target is _aten.detach.default or (
            getattr(source, "target", None) is without_gradients and not source.args[0]  # type: ignore[union-attr]
        )
        if is_detached and isinstance(node.meta.get("val"), torch.Tensor):
            _stop_where_read(graph, node)
    module.recompile()


def _stop_where_read(graph: Any, node: Any) -> None:
    """What writes to `node` in place must still reach the tensor that it is a view of."""
    for user in list(node.users):
        if _writes_to(user, node):
            _stop_where_read(graph, user)
        else:
            with graph.inserting_before(user):
                stopped = graph.call_function(STOP_GRADIENT, (node,))
            stopped.meta = dict(node.meta)
            user.replace_input_with(node, stopped)


def _writes_to(user: Any, node: Any) -> bool:
    """Whether `user`, or a user of a view that it makes, changes `node`."""
    schema = getattr(user.target, "_schema", None)
    if schema is None or user.args[:1] != (node,) or schema.arguments[0].alias_info is None:
        return False
    return schema.is_mutable or any(_writes_to(later, user) for later in user.users)


@contextlib.contextmanager
def _with_values(module: torch.nn.Module) -> Iterator[None]:
    """Puts meta tensors on the CPU for a while, in memory that is never touched.

    Left on the meta device, they would take there the constants that the module makes as it runs.
    """
    stand_ins: dict[int, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            tensors: Any
            for tensors in layer._parameters, layer._buffers:
                for name, old in list(tensors.items()):
                    if old is not None and old.is_meta:
                        new = torch.empty_like(old, device="cpu")
                        new = (
                            torch.nn.Parameter(new, old.requires_grad)
                            if tensors is layer._parameters
                            else new
                        )
                        stack.callback(tensors.__setitem__, name, old)
                        tensors[name] = stand_ins.setdefault(id(old), new)
        yield
