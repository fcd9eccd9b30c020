"""Removing what a graph does not need, and checking what is left."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxcache.graph import ops
from jaxcache.graph.editing import Custom, Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of, pruned, variables
from jaxcache.transforms.axes import reorders
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.refusals import line_of

_PRINTS = {"debug_callback", "debug_print"}  # They would show the whole text, which no step has.
# A layout that was asked for was for the shapes of training, and nothing here is differentiated.
_NO_OPS = ops.IDENTITIES | {"optimization_barrier", "sharding_constraint"}
_RESHAPES = {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "tile", "transpose"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def remove_no_ops(graph: Graph, module: Module) -> tuple[Graph, Info]:
    graph, count = rewrite(graph, lambda _, node: _passed_on(node))
    return graph, Info.of(count)


def remove_dead_code(graph: Graph, module: Module) -> tuple[Graph, Info]:
    alive = pruned(graph)
    return alive, Info.of(len(graph.nodes) - len(alive.nodes))


def merge_common_subexpressions(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """Also merges constants that are equal, as those of NumPy are in each layer."""
    seen: dict[Hashable, Any] = {}
    constants = {var: seen.setdefault(_content(x), var) for var, x in graph.constants.items()}

    def merge(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if not editor.nodes:
            editor.names.update(constants)
        if node.eqn.effects or node.bodies or isinstance(node, Custom):
            return None
        operands = (
            x if isinstance(x, Var) else (x.aval, _content(x.val))
            for x in editor.current(node.inputs)
        )
        first = seen.setdefault((node.op, *node.params.items(), *operands), node)
        return None if first is node else first.outputs

    graph, count = rewrite(graph, merge)
    return graph, Info(num_matches=count, is_clean=True)


def check_shapes(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """Raises for a value that is read before it is made, or is not of the type that it claims."""
    made = {*graph.inputs, *graph.constants}
    for node in graph.nodes:
        if not made.issuperset(node.reads):
            raise ValueError(f"`{node.op}` at {line_of(node)} reads a value that nothing has made")
        made.update(node.outputs)
        if isinstance(node, Custom) or node.bodies:
            continue
        primitive = node.eqn.primitive
        avals, _ = primitive.abstract_eval(*map(aval_of, node.inputs), **node.params)
        found = [_type(x) for x in (avals if primitive.multiple_results else [avals])]
        if found != (claimed := [_type(var.aval) for var in node.outputs]):
            raise ValueError(f"`{node.op}` at {line_of(node)} gives {found}, not {claimed}")
    if not made.issuperset(variables(graph.outputs)):
        raise ValueError("the graph returns a value that nothing has made")
    return graph, Info(has_valid_shapes=True)


def _passed_on(node: Node) -> Sequence[Atom] | None:
    if node.op in _NO_OPS:
        return node.inputs
    if node.op in _PRINTS:
        return ()
    if node.op not in _RESHAPES and node.op not in _NEUTRAL:
        return None
    first, last = node.inputs[0], node.inputs[-1]
    if _type(first.aval) != _type(node.outputs[0].aval) or reorders(node):
        return None
    is_neutral = isinstance(last, Literal) and bool(last.val == _NEUTRAL.get(node.op))
    return [first] if node.op in _RESHAPES or is_neutral else None


def _type(aval: Any) -> tuple[Any, ...]:
    return getattr(aval, "dtype", None), getattr(aval, "shape", None)


def _content(value: Any) -> Hashable:
    # An array of JAX's may be a weight that the function closes over, and too large to read.
    is_array = isinstance(value, jax.Array)
    if is_array and (value.size > 1 << 16 or jnp.issubdtype(value.dtype, jax.dtypes.extended)):
        return id(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()
