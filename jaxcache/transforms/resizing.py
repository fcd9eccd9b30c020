"""A graph for a few chosen positions of one row, made from the graph for a whole batch."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxcache.graph.editing import Editor
from jaxcache.graph.graph import Graph, Node, aval_of
from jaxcache.transforms.axes import Place, Sizes
from jaxcache.transforms.flow import Flow, counted_axes
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Argument, Module, Weight
from jaxcache.transforms.refusals import DeployError

_SHAPE_PARAMS = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
}


def narrow_to_one_token(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """Refuses whatever still mixes tokens. The rest is a function of one token, for `jax.vmap`."""
    if fault := Flow(graph, module.sizes).fault():
        raise fault
    return resized(graph, module.sizes, 1), Info.of(1)


def resized(graph: Graph, sizes: Sizes, tokens: int) -> Graph:
    """`graph` for so many `tokens`, whose positions are one more input, the last."""
    editor = Editor(graph)
    aval = jax.typeof(np.zeros(tokens, np.int32))
    positions = Argument(aval, None, frozenset([Place(True, 0)]), is_positions=True)

    def smaller(var: Var) -> Var:
        aval = aval_of(var)
        if (shape := sizes.shrunk(aval.shape, tokens)) == aval.shape or isinstance(var, Weight):
            return var
        aval = aval.update(shape=shape)
        if isinstance(var, Argument):
            return Argument(aval, var.index, var.places, var.is_positions)
        return Var(aval)

    editor.inputs = [*map(smaller, graph.inputs), positions]
    editor.names.update(zip(graph.inputs, editor.inputs, strict=False))
    for var, value in graph.constants.items():
        if any(map(sizes.holds, aval_of(var).shape)):
            row = _one_row(np.asarray(value), sizes)
            editor.constants[table := Var(aval_of(var).update(shape=row.shape))] = row
            along = {axis: 0 for axis, size in enumerate(row.shape) if size == sizes.tokens}
            editor.names[var] = editor.call(functools.partial(_rows_at, along), table, positions)[0]
    for node in graph.nodes:
        editor.source = node.eqn
        outputs = tuple(map(smaller, node.outputs))
        if along := counted_axes(node, sizes):
            count = functools.partial(_counted, node, along, aval_of(outputs[0]))
            editor.replace(node, editor.call(count, positions, *node.inputs))
        else:
            small = type(node)(_equation(node, sizes, tokens), node.inputs, outputs, node.bodies)
            editor.replace(node, editor.add(small))
    return editor.graph()


def sampled(value: np.ndarray, sizes: Sizes, positions: np.ndarray) -> np.ndarray:
    """Of a value that was computed whole, the part that a `resized` graph would have."""
    for axis, size in enumerate(value.shape):
        if size in sizes:
            value = value.take(positions if size == sizes.tokens else [0], axis)
    return value


def _equation(node: Node, sizes: Sizes, tokens: int) -> Any:
    if node.op == "slice":
        whole = aval_of(node.inputs[0]).shape
        ends = zip(node.params["limit_indices"], whole, sizes.shrunk(whole, tokens), strict=True)
        changes = {"limit_indices": tuple(new if end == old else end for end, old, new in ends)}
    elif key := _SHAPE_PARAMS.get(node.op):
        changes = {key: sizes.shrunk(node.params[key], tokens)}
    else:
        return node.eqn
    return node.eqn.replace(params={**node.params, **changes})


def _counted(node: Node, along: dict[int, int], aval: Any, positions: Any, *args: Any) -> Any:
    if node.op == "iota":
        return lax.broadcast_in_dim(positions.astype(aval.dtype), aval.shape, tuple(along))
    table, *starts = args
    sizes = [table.shape[i] if i in along else size for i, size in enumerate(aval.shape)]
    starts = [0 if i in along else x for i, x in enumerate(starts or node.params["start_indices"])]
    table = table if tuple(sizes) == table.shape else lax.dynamic_slice(table, starts, sizes)
    return _rows_at(along, table, positions)


def _rows_at(along: dict[int, int], table: jax.Array, positions: jax.Array) -> jax.Array:
    for axis, start in along.items():
        table = jnp.take(table, positions + start, axis, mode="fill")
    return table


def _one_row(value: np.ndarray, sizes: Sizes) -> np.ndarray:
    row = value[tuple(slice(1 if size == sizes.batch else None) for size in value.shape)]
    if _is_merged(value.shape, sizes) or (row is not value and not (row == value).all()):
        raise DeployError(f"the model makes a constant of {value.shape} that mixes rows or tokens")
    return row


def _is_merged(shape: Iterable[int], sizes: Sizes) -> bool:
    return any(sizes.holds(size) and size not in sizes for size in shape)
