"""A guess at how each value is split between devices, so that it is counted by its shard.

The compiler decides that after tracing. This follows the arguments' shardings forward as it would,
and takes a value to be whole wherever it cannot tell.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var
from jax.sharding import NamedSharding

from jaxcache.graph import ops
from jaxcache.graph.graph import (
    Atom,
    Graph,
    Node,
    Split,
    Splits,
    aval_of,
    nbytes,
    renamed,
    splits_of,
)


def split_by(aval: Any, sharding: Any) -> Var:
    """A variable that is split as `sharding` says."""
    if not isinstance(sharding, NamedSharding) or not hasattr(aval, "shape"):
        return Var(aval)
    entries = [*sharding.spec, *[None] * aval.ndim][: aval.ndim]
    names = [x if isinstance(x, tuple) else (x,) if isinstance(x, str) else () for x in entries]
    return _variable(aval, [tuple((n, sharding.mesh.shape[n]) for n in each) for each in names])


def with_splits(graph: Graph, shardings: Sequence[Any]) -> Graph:
    """`graph` for inputs with these shardings."""
    inputs = tuple(map(split_by, map(aval_of, graph.inputs), shardings))
    if not any(isinstance(var, Split) for var in inputs):
        return graph
    names: dict[Any, Any] = dict(zip(graph.inputs, inputs, strict=True))

    nodes = []
    for node in graph.nodes:
        nodes.append(applied(node, renamed(names, node.inputs)))
        names.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return Graph(inputs, tuple(nodes), renamed(names, graph.outputs), graph.constants)


def applied(node: Node, inputs: tuple[Atom, ...]) -> Node:
    """The operation of `node` on other inputs, with new outputs."""
    avals = [aval_of(var) for var in node.outputs]
    if node.op == "sharding_constraint":
        outputs = [split_by(avals[0], node.params["sharding"])]
    elif any(_is_explicit(aval) for aval in avals):
        outputs = [split_by(aval, getattr(aval, "sharding", None)) for aval in avals]
    elif any(isinstance(atom, Split) for atom in inputs):
        outputs = [_variable(aval, _follow(node, inputs, aval)) for aval in avals]
    else:
        outputs = list(map(Var, avals))
    return Node(node.eqn, inputs, tuple(outputs), node.bodies)


def gathered_bytes(node: Node) -> int:
    """What a product must gather first, because its operands' splits do not agree."""
    if node.op != "dot_general" or not all(isinstance(atom, Split) for atom in node.inputs):
        return 0
    left, right = map(splits_of, node.inputs)
    pairs = [pair for dims in node.params["dimension_numbers"] for pair in zip(*dims, strict=True)]
    agreed = {axis for i, j in pairs if left[i] == right[j] for axis in left[i]}
    if set(itertools.chain(*left)).intersection(itertools.chain(*right)) <= agreed:
        return 0
    return min(nbytes(Var(atom.aval)) for atom in node.inputs)


def _is_explicit(aval: Any) -> bool:
    """Whether its sharding is part of its type, so that there is no need to guess."""
    return hasattr(aval, "sharding") and bool(aval.sharding.mesh.explicit_axes)


def _variable(aval: Any, splits: Sequence[Any] | None) -> Var:
    used: set[Any] = set()
    kept = []
    for axes, size in zip(splits or (), getattr(aval, "shape", ()), strict=False):
        fits = used.isdisjoint(axes) and size % math.prod(n for _, n in axes) == 0
        kept.append(tuple(axis for axis in axes if axis[1] > 1) if fits else ())
        used.update(kept[-1])
    return Split(aval, tuple(kept)) if used else Var(aval)


def _follow(node: Node, inputs: tuple[Atom, ...], result: Any) -> Sequence[Any] | None:
    op, params, first = node.op, node.params, splits_of(inputs[0])
    if op in ops.ELEMENTWISE or op in ops.IDENTITIES or op in ("concatenate", "pad", "split"):
        alike = [a for a in inputs if isinstance(a, Split) and aval_of(a).ndim == result.ndim]
        return max(alike, key=lambda atom: atom.parts).splits if alike else None
    if op in ("slice", "dynamic_slice", "rev") or op in ops.UPDATES:
        return first
    if op == "transpose":
        return [first[i] for i in params["permutation"]]
    if op == "broadcast_in_dim":
        moved = dict(zip(params["broadcast_dimensions"], first, strict=True))
        return [moved.get(i, ()) for i in range(result.ndim)]
    if op in ops.REDUCTIONS or op == "squeeze":
        return _without(first, params["dimensions" if op == "squeeze" else "axes"])
    if op == "reshape":  # an axis keeps its split if as many elements come before it
        source = zip(_counts_before(aval_of(inputs[0]).shape), first, strict=False)
        by_count = {count: axes for count, axes in source if axes}
        targets = zip(_counts_before(result.shape), result.shape, strict=False)
        return [by_count.get(count, ()) if size > 1 else () for count, size in targets]
    if op == "dot_general":
        (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = params["dimension_numbers"]
        second = splits_of(inputs[1])
        return [
            *(first[i] or second[j] for i, j in zip(lhs_batch, rhs_batch, strict=True)),
            *_without(first, (*lhs_sum, *lhs_batch)),
            *_without(second, (*rhs_sum, *rhs_batch)),
        ]
    if op == "gather":
        batch, offsets = iter(splits_of(inputs[1])), params["dimension_numbers"].offset_dims
        return [() if i in offsets else next(batch) for i in range(result.ndim)]
    return None


def _without(splits: Splits, axes: Sequence[int]) -> list[Any]:
    return [each for i, each in enumerate(splits) if i not in axes]


def _counts_before(shape: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))
