"""`lax.associative_scan`, which is traced as a tree of slices, as the plain scan that it equals.

At the top of that tree, `out[2::2] = combine(out[1::2], x[2::2])`, and `out[0] = x[0]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.graph.editing import Ancestry, Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.transforms import axes
from jaxcache.transforms.axes import Sizes


def as_plain_scans(graph: Graph, sizes: Sizes) -> Graph:
    """For the results whose next value needs only their own last one, as `a * h + b` does."""
    ancestry = Ancestry(graph)

    def match(editor: Editor, node: Node) -> Sequence[Atom] | None:
        pads: list[Any] = [ancestry.maker(atom, "pad") for atom in node.inputs]
        if node.op != "add" or None in pads:
            return None
        even, odd = ancestry.maker(pads[0].inputs[0], "concatenate"), pads[1].inputs[0]
        if even is None or len(even.inputs) != 2:
            return None
        axis, (head, rest) = even.params["dimension"], even.inputs
        spread = [pad.params["padding_config"][axis] for pad in pads]
        first = _sliced(ancestry.maker(head, "slice"), axis, 0, sizes)
        if spread != [(0, 0, 1), (1, 1, 1)] or first is None:
            return None

        def is_combining(node: Node) -> bool:
            is_shapeless = node.op in axes.ELEMENTWISE or node.op == "dot_general"
            return node.outputs[0] is not odd and is_shapeless

        combine = ancestry.behind([rest], is_combining)
        carried = [var is odd for var in combine.inputs]
        operands: list[Any] = [
            first if x is odd else whole(editor, x, axis) for x in combine.inputs
        ]
        if any(x is None for x in operands):
            return None
        return editor.call(functools.partial(_scan, combine, carried, axis), first, *operands)

    def whole(editor: Editor, atom: Atom, axis: int) -> Atom | None:
        """For every token, the value that `atom` is for every other one."""
        shape, node = aval_of(atom).shape, ancestry.maker(atom)
        if shape[axis : axis + 1] != (sizes.tokens // 2,):
            return atom
        if node is None or node.op == "slice":
            return _sliced(node, axis, 2, sizes)
        # Under `vmap`, a decay that all rows share is broadcast after it is sliced.
        if node.op == "broadcast_in_dim":
            dims, x = node.params["broadcast_dimensions"], node.inputs[0]
            source = whole(editor, x, dims.index(axis)) if axis in dims else x
            shape = (*shape[:axis], sizes.tokens, *shape[axis + 1 :])
            spread = functools.partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=dims)
            return None if source is None else editor.call(spread, source)[0]
        if node.op not in axes.ELEMENTWISE:
            return None
        args: list[Any] = [whole(editor, x, axis) for x in node.inputs]
        return None if any(x is None for x in args) else editor.again(node, *args)[0]

    return rewrite(graph, match)[0]


def _sliced(node: Node | None, axis: int, start: int, sizes: Sizes) -> Atom | None:
    """The value of which `node` takes the first token or, from `start=2`, every other one."""
    if node is None or aval_of(node.inputs[0]).shape[axis] != sizes.tokens:
        return None
    stride = node.params["strides"][axis] if node.params["strides"] else 1
    return (
        node.inputs[0]
        if (node.params["start_indices"][axis], stride) == (start, start or 1)
        else None
    )


def _scan(combine: Graph, carried: list[bool], axis: int, first: Any, *operands: Any) -> jax.Array:
    length = first.shape[axis]

    def by_token(x: Any) -> Any:
        return jnp.moveaxis(x, axis, 0) if jnp.shape(x)[axis : axis + 1] == (length,) else None

    def step(state: jax.Array, token: Any) -> Any:
        number, start, rows = token
        args = [
            state if is_carried else whole if row is None else jnp.expand_dims(row, axis)
            for is_carried, whole, row in zip(carried, operands, rows, strict=True)
        ]
        state = jnp.where(number == 0, jnp.expand_dims(start, axis), combine(*args)[0])
        return state, state.squeeze(axis)

    empty = jnp.zeros((*first.shape[:axis], 1, *first.shape[axis + 1 :]), first.dtype)
    tokens = jnp.arange(length), by_token(first), list(map(by_token, operands))
    return jnp.moveaxis(lax.scan(step, empty, tokens)[1], 0, axis)
