"""How one operation runs on a block of rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxcache.graph import ops
from jaxcache.graph.graph import Node, aval_of

# How the results of a reduction over each block combine.
COMBINATIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_SHAPE_PARAMS = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}


def row_operands(node: Node) -> list[int] | None:
    """If some rows of the result need only those rows of some operands, which operands they are."""
    if len(node.outputs) != 1 or node.eqn.effects:
        return None
    shape = getattr(node.outputs[0].aval, "shape", ())
    if not shape or shape[0] < 2:
        return None
    op, params = node.op, node.params
    aligned = [i for i, atom in enumerate(node.inputs) if aval_of(atom).shape[:1] == shape[:1]]
    if op in ops.ELEMENTWISE or op in ops.IDENTITIES:
        return aligned
    if op == "iota":
        return [] if params["dimension"] else None
    if op == "broadcast_in_dim":
        return aligned if params["broadcast_dimensions"][:1] == (0,) else []
    if op == "dot_general":
        return (
            aligned
            if [tuple(d[:1]) for d in params["dimension_numbers"][1]] == [(0,)] * 2
            else None
        )
    keeps_rows = (
        (op in ops.RANDOM and _keys_are_independent(node))
        or op == "bitcast_convert_type"
        or (op in ops.REDUCTIONS and 0 not in params["axes"])
        or (op == "transpose" and params["permutation"][0] == 0)
        or (op == "squeeze" and 0 not in params["dimensions"])
        or (op == "reshape" and params["dimensions"] is None)
    )
    return aligned if keeps_rows and aligned == [0] else None


def _keys_are_independent(node: Node) -> bool:
    """Other generators than threefry draw a whole batch from its first key."""
    return any(aval_of(atom).dtype.name == "key<fry>" for atom in (*node.inputs, *node.outputs))


def on_rows(eqn: Any, count: int) -> Any:
    """`eqn`, an operation that has `row_operands` or a scan, for `count` rows."""
    if eqn.primitive.name == "scan":
        return eqn.replace(params={**eqn.params, "length": count})
    if (name := _SHAPE_PARAMS.get(eqn.primitive.name)) is None:
        return eqn
    return eqn.replace(params={**eqn.params, name: (count, *eqn.params[name][1:])})


def padded_span(node: Node) -> tuple[int, int] | None:
    """The rows that the operand of a `pad` lands in, if it only adds rows of zeros."""
    (before, after, between), *others = node.params["padding_config"]
    operand, value = node.inputs
    if not isinstance(value, Literal) or value.val != 0 or not aval_of(operand).size:
        return None
    is_plain = min(before, after) >= 0 and not between and not any(map(any, others))
    return (int(before), int(before) + aval_of(operand).shape[0]) if is_plain else None


# These are traced once for each kind of arguments, so they are plain functions of their arguments.


def take_rows(start: int, stop: int, array: Any) -> Any:
    return lax.slice_in_dim(array, start, stop)


def join_rows(*blocks: Any) -> Any:
    return lax.concatenate(blocks, 0)


def zero_rows(count: int, like: Any) -> Any:
    return lax.full_like(like, 0, shape=(count, *like.shape[1:]))


def only_row(block: Any) -> Any:
    return lax.squeeze(block, [0])


def as_block(row: Any) -> Any:
    return lax.reshape(row, (1, *row.shape))


def combine(op: str, *partials: Any) -> Any:
    dtype = partials[0].dtype
    wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
    return functools.reduce(COMBINATIONS[op], [x.astype(wide) for x in partials]).astype(dtype)
