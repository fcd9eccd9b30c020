"""Indices that follow from the positions alone, and so can be computed ahead of the text."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.transforms.axes import Sizes
from jaxcache.transforms.evaluation import Evaluator
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Argument, Module

# In dimension numbers: the axes that are indexed, those of them that the result lacks, and the
# axes of the indices that run along the operand's.
_GATHER = "start_index_map", "collapsed_slice_dims", "start_indices_batching_dims"
_SCATTER = "scatter_dims_to_operand_dims", "inserted_window_dims", "scatter_indices_batching_dims"


def remove_own_indices(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """In `x[arange(len(x)), chosen]` each row or token reads itself, so nothing is mixed."""
    evaluate, sizes = Evaluator(graph), module.sizes

    def remove(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op == "gather" or node.op.startswith("scatter"):
            return _batched(editor, node, evaluate, sizes)
        if node.op == "slice" and isinstance(x := node.inputs[0], Argument) and x.is_positions:
            row = aval_of(node.outputs[0])
            if row.shape == (1, sizes.tokens):
                return editor.call(lambda: lax.broadcasted_iota(row.dtype, row.shape, 1))
        return None

    graph, count = rewrite(graph, remove)
    return graph, Info.of(count)


def limit_length(module: Module) -> tuple[Module, Info]:
    """Lowers `max_length` to the end of any table of positions: JAX reads past it with no error."""
    ends, tokens = [], module.sizes.tokens
    for graph in module.graphs.values():
        evaluate = Evaluator(graph)
        for node in graph.nodes:
            if node.op != "gather" or node.params["mode"] == lax.GatherScatterMode.CLIP:
                continue
            table, shape = (aval_of(atom).shape for atom in node.inputs)
            if shape.count(tokens) == 1 and (indices := evaluate(node.inputs[1])) is not None:
                last = np.subtract(table, node.params["slice_sizes"])
                is_past = indices > last[list(node.params["dimension_numbers"].start_index_map)]
                along = np.moveaxis(is_past, shape.index(tokens), 0).reshape(tokens, -1)
                ends += np.flatnonzero(along.any(axis=1))[:1].tolist()
    ends = [end for end in ends if 0 < end < (module.max_length or 0)]
    return module.replace(max_length=min(ends, default=None)), Info.of(len(ends))


def _batched(
    editor: Editor, node: Node, evaluate: Evaluator, sizes: Sizes
) -> Sequence[Atom] | None:
    """`node` as `jax.vmap` would have made it, with batching axes in place of its own indices."""
    numbers, names = node.params["dimension_numbers"], _GATHER if node.op == "gather" else _SCATTER
    indexed, dropped, fellows = (getattr(numbers, name) for name in names)
    table, joined = aval_of(node.inputs[0]).shape, evaluate.ancestry.maker(node.inputs[1])
    columns = joined.inputs if joined and joined.op == "concatenate" else node.inputs[1:2]
    shape = (*aval_of(node.inputs[1]).shape[:-1], 1)
    if any(aval_of(column).shape != shape for column in columns):
        return None
    own: dict[int, int] = {}
    for axis, column in zip(indexed, columns, strict=False):
        if sizes.holds(size := table[axis]) and axis in dropped and shape.count(size) == 1:
            along, values = shape.index(size), evaluate(column)
            is_own = (
                values is not None and (np.moveaxis(values, along, -1) == np.arange(size)).all()
            )
            if is_own and along not in (*fellows, *own.values()):
                own[axis] = along
    if not own:
        return None
    left = (tuple(axis for axis in axes if axis not in own) for axes in (indexed, dropped))
    changes = dict(zip(names, (*left, (*fellows, *own.values())), strict=True))
    # A gather's batching axes must be in order.
    pairs = sorted(zip((*numbers.operand_batching_dims, *own), changes[names[2]], strict=True))
    changes["operand_batching_dims"], changes[names[2]] = zip(*pairs, strict=True)
    params = {**node.params, "dimension_numbers": numbers._replace(**changes)}
    kept = [column for axis, column in zip(indexed, columns, strict=True) if axis not in own]
    (indices,) = editor.call(functools.partial(_joined, aval_of(node.inputs[1])), *kept)
    inputs = node.inputs[0], indices, *node.inputs[2:]
    params["indices_are_sorted"] = False
    return editor.add(Node(node.eqn.replace(params=params), inputs, node.outputs, node.bodies))


def _joined(old: Any, *columns: Any) -> Any:
    return jnp.concatenate(columns, -1) if columns else jnp.zeros((*old.shape[:-1], 0), old.dtype)
