"""Finding the nodes that need only some rows of their operand, such as an embedding lookup."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxcache.graph.graph import Node, aval_of, like, splice


class RowRead(NamedTuple):
    """A node split in two: reading `rows` from its first operand, and the `rest` of its work.

    A scalar `start` is the first of consecutive rows; an array names each row. Either is clamped
    to the operand.
    """

    start: int | Var
    rows: Var
    rest: list[Node]


def as_row_read(node: Node) -> RowRead | None:
    """`node` as a read along the first axis, if it is one and leaves some rows unread."""
    split = {"slice": _slice, "dynamic_slice": _dynamic_slice, "gather": _gather}.get(node.op)
    return split(node) if split and aval_of(node.inputs[0]).ndim else None


def _slice(node: Node) -> RowRead | None:
    (first, *starts), (end, *limits) = node.params["start_indices"], node.params["limit_indices"]
    params = {**node.params, "start_indices": (0, *starts), "limit_indices": (end - first, *limits)}
    if (rows := _rows(node, end - first)) is None:
        return None
    return _finish(first, rows, Node(node.eqn.replace(params=params), (rows,), node.outputs))


def _dynamic_slice(node: Node) -> RowRead | None:
    _, start, *starts = node.inputs
    if (rows := _rows(node, node.params["slice_sizes"][0])) is None:
        return None
    zero = Literal(np.zeros((), aval_of(start).dtype), start.aval)
    rest = dataclasses.replace(node, inputs=(rows, zero, *starts))
    return _finish(int(start.val) if isinstance(start, Literal) else start, rows, rest)


def _finish(start: int | Var, rows: Var, rest: Node) -> RowRead:
    if aval_of(rows).shape == aval_of(rest.outputs[0]).shape:
        return RowRead(start, rest.outputs[0], [])
    return RowRead(start, rows, [rest])


def _gather(node: Node) -> RowRead | None:
    table, indices = node.inputs
    dimensions = node.params["dimension_numbers"]
    if (
        dimensions.start_index_map != (0,)
        or dimensions.operand_batching_dims
        or node.params["slice_sizes"][0] != 1
        or isinstance(indices, Literal)
    ):
        return None
    count = math.prod(aval_of(indices).shape)
    if (rows := _rows(node, count)) is None:
        return None

    def renumber(indices: jax.Array) -> jax.Array:
        numbers = jnp.arange(count).reshape(indices.shape)
        if node.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return numbers
        last = min(aval_of(table).shape[0] - 1, jnp.iinfo(indices.dtype).max)
        return jnp.where((indices >= 0) & (indices <= last), numbers, count)

    nodes, (numbers,) = splice(renumber, indices)
    # Filled rows all take one number, which breaks these promises.
    params = {**node.params, "indices_are_sorted": False, "unique_indices": False}
    rest = Node(node.eqn.replace(params=params), (rows, numbers), node.outputs)
    return RowRead(indices, rows, [*nodes, rest])


def _rows(node: Node, count: int) -> Var | None:
    """A variable for `count` rows of the node's operand, unless that is all of them or none."""
    operand = node.inputs[0]
    return like(operand, count) if 0 < count < aval_of(operand).shape[0] else None
