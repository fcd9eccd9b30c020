"""Where the batch and the tokens lie in a value, and where each operation takes them.

A model is traced with a prime number of rows and another of tokens, neither of which divides any
size of its own. So a size alone tells whether an axis holds them, even one that was merged.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxcache.graph import ops
from jaxcache.graph.graph import Graph, Node, aval_of


class Place(NamedTuple):
    is_tokens: bool  # or else the batch
    axis: int
    inner: int = 1  # how many elements of a merged axis lie between one token and the next


Places = frozenset[Place]
Links = Sequence[int | None]  # for each axis of an operand, the result's axis that it runs along

ELEMENTWISE = ops.ELEMENTWISE | ops.IDENTITIES | {"delay"}
ELEMENTWISE |= {"acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh"}
ELEMENTWISE |= {"clz", "complex", "digamma", "eq_to", "fma", "fmuladd", "le_to", "lgamma", "log2"}
ELEMENTWISE |= {"lt_to", "mulhi", "one_minus_square", "population_count"}
_REDUCTIONS = ops.REDUCTIONS | {"reduce_prod", "reduce_xor", "squeeze", "unstack"}
# Operations that work along the axes in this parameter, and keep the others as they are.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "concatenate": "dimension",
    "rev": "dimensions",
    "sort": "dimension",
    "split": "axis",
    "top_k": "axis",
}


class Sizes(NamedTuple):
    """Those that the graphs were traced with."""

    batch: int
    tokens: int

    def holds(self, size: int) -> bool:
        """Whether an axis of `size` holds the batch or the tokens."""
        return size > 0 and not (size % self.batch and size % self.tokens)

    def shrunk(self, shape: Iterable[int], tokens: int = 1) -> tuple[int, ...]:
        """`shape`, for one row of so many `tokens`."""

        def shrink(size: int) -> int:
            for old, new in (self.batch, 1), (self.tokens, tokens):
                if size and size % old == 0:
                    return shrink(size // old) * new
            return size

        return tuple(map(shrink, shape))

    def places_in(self, shape: Iterable[int]) -> Places:
        """The axes that are the batch or the tokens, and nothing more."""
        return frozenset(
            Place(size == self.tokens, axis) for axis, size in enumerate(shape) if size in self
        )


def sizes_in(graph: Graph) -> set[int]:
    values = (*graph.inputs, *graph.constants, *(x for node in graph.nodes for x in node.outputs))
    return {size for var in values for size in getattr(var.aval, "shape", ())}


def token_places(places: Places) -> list[Place]:
    return sorted(place for place in places if place.is_tokens)


def moved(node: Node, operand: int, place: Place, sizes: Sizes) -> Place | None:
    """Where `place` of an operand lies in the result. None if `node` works across it."""
    if node.op != "reshape":
        axis = links(node)[operand][place.axis]
        return None if axis is None else place._replace(axis=axis)
    before, after = aval_of(node.inputs[0]).shape, aval_of(node.outputs[0]).shape
    order = order_of(node)
    stride = place.inner * math.prod(before[i] for i in order[order.index(place.axis) + 1 :])
    for axis, size in enumerate(after):
        inner, rest = divmod(stride, math.prod(after[axis + 1 :]))
        if not rest and size % (inner * sizes[place.is_tokens]) == 0:
            return Place(place.is_tokens, axis, inner)
    return None


def links(node: Node) -> list[Links]:
    """For each operand. An operation that is not known here works across all of its axes."""
    op, params = node.op, node.params
    shapes = [getattr(atom.aval, "shape", ()) for atom in node.inputs]
    if op in ELEMENTWISE:
        return [range(len(shape)) for shape in shapes]
    if op == "broadcast_in_dim":
        return [params["broadcast_dimensions"]]
    if op == "transpose":
        return [[params["permutation"].index(axis) for axis in range(len(shapes[0]))]]
    if op == "stack":
        return [[axis + (axis >= params["axis"]) for axis in range(len(x))] for x in shapes]
    if op in _REDUCTIONS:
        gone = _axes(next(params[key] for key in ("axes", "dimensions", "axis") if key in params))
        kept = others(len(shapes[0]), gone)
        return [[kept.index(axis) if axis in kept else None for axis in range(len(shapes[0]))]]
    if op == "dot_general":
        return _of_product(params["dimension_numbers"], shapes)
    if op == "gather":
        return _of_gather(params, shapes, aval_of(node.outputs[0]).ndim)
    if op.startswith("scatter"):
        return _of_scatter(params["dimension_numbers"], shapes)
    crossed = _crossed(node, shapes)
    return [[None if i in crossed else i for i in range(len(shape))] for shape in shapes]


def order_of(node: Node) -> list[int]:
    """The axes of the operand of a transpose, reshape or broadcast, as they lie in its result."""
    own = range(aval_of(node.inputs[0]).ndim)
    if node.op == "broadcast_in_dim":
        return sorted(own, key=node.params["broadcast_dimensions"].__getitem__)
    key = {"transpose": "permutation", "reshape": "dimensions"}.get(node.op, "")
    return list(node.params.get(key) or own)


def reorders(node: Node) -> bool:
    return (order := order_of(node)) != sorted(order)


def others(count: int, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(count)).difference(*taken))


def _axes(value: Any) -> Sequence[int]:
    return value if isinstance(value, Sequence) else [int(value)]


def _crossed(node: Node, shapes: list[tuple[int, ...]]) -> Sequence[int]:
    rank = max(map(len, shapes), default=0)
    if node.op in _ALONG:
        return [axis % rank for axis in _axes(node.params.get(_ALONG[node.op], -1))]
    if node.op in ("fft", "projection"):
        return range(len(shapes[0]))[-len(node.params.get("fft_lengths", [0])) :]
    if node.op == "bitcast_convert_type":  # which may add a last axis, or take one away
        return range(aval_of(node.outputs[0]).ndim, rank)
    if node.op == "pad":
        return [axis for axis, amounts in enumerate(node.params["padding_config"]) if any(amounts)]
    if node.op in ("slice", "dynamic_slice", "dynamic_update_slice", "tile"):
        other = shapes[1] if node.op == "dynamic_update_slice" else aval_of(node.outputs[0]).shape
        return [axis for axis, size in enumerate(shapes[0]) if size != other[axis]]
    return range(rank)


def _of_product(numbers: Any, shapes: list[tuple[int, ...]]) -> list[Links]:
    found: list[Links] = []
    first = len(numbers[1][0])
    for shape, summed, shared in zip(shapes, *numbers, strict=True):
        free = others(len(shape), summed, shared)
        axes = {axis: i for i, axis in (*enumerate(shared), *enumerate(free, first))}
        found.append([axes.get(axis) for axis in range(len(shape))])
        first += len(free)
    return found


def _of_gather(params: Any, shapes: list[tuple[int, ...]], rank: int) -> list[Links]:
    numbers, table = params["dimension_numbers"], shapes[0]
    of_indices = others(rank, numbers.offset_dims)
    sliced = others(len(table), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    axes = {
        axis: to
        for axis, to in zip(sliced, numbers.offset_dims, strict=True)
        if params["slice_sizes"][axis] == table[axis] and axis not in numbers.start_index_map
    }
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    axes |= {axis: of_indices[fellow] for axis, fellow in pairs}
    return [[axes.get(axis) for axis in range(len(table))], [*of_indices, None]]


def _of_scatter(numbers: Any, shapes: list[tuple[int, ...]]) -> list[Links]:
    target, indices, updates = shapes
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    of_indices = dict(pairs)
    windows = others(len(target), numbers.inserted_window_dims, numbers.operand_batching_dims)
    of_updates: dict[int, int | None] = {
        axis: to
        for axis, to in zip(numbers.update_window_dims, windows, strict=True)
        if updates[axis] == target[to] and to not in numbers.scatter_dims_to_operand_dims
    }
    kept = {*of_updates.values(), *numbers.operand_batching_dims}
    for i, axis in enumerate(others(len(updates), numbers.update_window_dims)):
        of_updates[axis] = of_indices.get(i)
    return [
        [axis if axis in kept else None for axis in range(len(target))],
        [of_indices.get(axis) for axis in range(len(indices))],
        [of_updates.get(axis) for axis in range(len(updates))],
    ]
