"""Running an exported graph on JAX arrays."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import torch
from jax import lax
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from interop.aten.registry import Call, Lowering

_aten = torch.ops.aten
# Checks on values cannot raise under jit, and the graph's own dtypes need none.
_IGNORED = (
    *(_aten._assert_tensor_metadata.default, _aten._assert_async.msg, _aten._assert_async.default),
    *(_aten.sym_constrain_range.default, _aten.sym_constrain_range_for_size.default),
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?:\s+(\S.*))?')


class Interpreter:
    """Sizes are Python integers here, so dynamic axes are traced anew for each shape."""

    def __init__(self, module: Any, lowerings: Mapping[Any, Lowering]) -> None:
        self._nodes = list(module.graph.nodes)
        self._steps: dict[Any, Any] = {}
        self.missing: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.is_random = False
        for node in self._nodes:
            if node.op == "get_attr":
                self._steps[node] = inner = Interpreter(
                    module.get_submodule(node.target), lowerings
                )
                self.is_random |= inner.is_random
                for name, places in inner.missing.items():
                    self.missing[name] |= places
            elif node.op == "call_function":
                self._add(node, lowerings)

    def _add(self, node: Any, lowerings: Mapping[Any, Lowering]) -> None:
        operands = map_arg(node.args, lambda arg: arg.meta.get("val"))
        if _depends_on_values(node.meta.get("val")) and not _depends_on_values(operands):
            name = f"{node.target}, as its result's size depends on values"
            self.missing[name][_source(node)] = None
        elif lowering := lowerings.get(node.target):
            self._steps[node] = Call(node.target, lowering, operands, node.meta.get("val"))
            self.is_random |= lowering.is_random and _draws(node)
        elif isinstance(node.target, torch._ops.OperatorBase) and node.target not in _BUILT_IN:
            self.missing[str(node.target)][_source(node)] = None

    def __call__(self, inputs: Sequence[Any], key: Any) -> list[Any]:
        values: dict[Any, Any] = {}
        given = iter(inputs)
        for number, node in enumerate(self._nodes):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            step = self._steps.get(node)
            draws = isinstance(step, Interpreter) or (step is not None and step.lowering.is_random)
            own_key = jax.random.fold_in(key, number) if draws and key is not None else None
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "output":
                return list(args[0])
            elif isinstance(step, Interpreter):
                values[node] = lambda *inputs, step=step, key=own_key: step(inputs, key)
            else:
                try:
                    fn: Any = _BUILT_IN.get(node.target, node.target)  # or arithmetic on sizes
                    with jax.named_scope(_scope(node)):
                        values[node] = (
                            step(_as_lists(args), kwargs, own_key) if step else fn(*args, **kwargs)
                        )
                except Exception as error:
                    error.add_note(f"in {node.target}, from {_source(node)}")
                    raise
        raise AssertionError("a graph ends with its output")


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(f"the module does not take inputs of these sizes: {message}")


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return lax.cond(
        jax.numpy.reshape(condition, ()), lambda: if_true(*operands), lambda: if_false(*operands)
    )


_BUILT_IN: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_IGNORED, lambda *args, **kwargs: None),
    _aten._assert_scalar.default: _assert,
    torch.ops.higher_order.cond: _cond,
}


def _as_lists(args: Any) -> list[Any]:
    return [list(arg) if isinstance(arg, list | tuple) else arg for arg in args]


def arguments_of(node: Any) -> dict[str, Any]:
    """What a call of an operator is given, by the names in its schema."""
    names = (argument.name for argument in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def _draws(node: Any) -> bool:
    """Attention and dropout draw nothing at a rate of zero."""
    given = arguments_of(node)
    if node.target is _aten.scaled_dot_product_attention.default:
        return bool(given.get("dropout_p"))
    return given.get("train") is not False


def _depends_on_values(value: Any) -> bool:
    return any(free_unbacked_symbols(x) for x in _symbolic(value))


def _symbolic(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _symbolic(item)
    elif isinstance(value, torch.Tensor):
        yield from _symbolic(value.shape)
    elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        yield value


def _source(node: Any) -> str:
    return own_line(_FRAME.findall((node.meta.get("stack_trace") or "") + "\n"))


def _scope(node: Any) -> str:
    """As `file.py:line`, by which profiles and the errors of `deploy` name an operation."""
    return os.path.basename(_source(node).partition(": ")[0])


def own_line(frames: Sequence[Any]) -> str:
    """The innermost line of the module's own code, of frames that are a file, number and text."""
    own = [
        frame
        for frame in frames
        if not re.search(r"[/\\](torch|interop[/\\]functions)[/\\](?!test)", frame[0])
    ]
    return "{}:{}: {}".format(*(own or frames)[-1]) if frames else "an unknown line"
