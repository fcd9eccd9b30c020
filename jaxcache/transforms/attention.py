"""Finding attention by its outline: products that pair the tokens, and one that sums over keys.

What lies between them can be written in many ways. It is not matched but tried out: see `probing`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from jaxcache.graph.editing import Ancestry, Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of, variables
from jaxcache.transforms import axes
from jaxcache.transforms.axes import Place, Places, Sizes, token_places
from jaxcache.transforms.flow import Flow
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module


class Operand(NamedTuple):
    """How one token's queries, keys or values become a matrix, and each head's row of that."""

    order: tuple[int, ...]
    width: int
    rows: np.ndarray

    def matrix(self, x: Any) -> Any:
        return x.transpose(self.order).reshape(-1, self.width)


class Pairs(NamedTuple):
    """A value with an element for each head, query and key."""

    query: Place
    key: Place
    heads: np.ndarray  # for each head, its element when there is one token


class Term(NamedTuple):
    """A product of queries and keys. Scores are the sum of one or more."""

    q: Operand
    k: Operand
    scores: Pairs


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """The operation of a node whose inputs are the values, each term's `q` and `k`, and `extras`.

    Heads are numbered as they lie in the output.
    """

    terms: tuple[Term, ...]
    v: Operand
    weights: Pairs
    is_head_last: bool
    places: list[Places]
    weigh: Graph  # from each term's scores, and the extras, to the weights
    body: Graph
    softmax: Any = None  # once it is known

    def __call__(self, *args: Any) -> Sequence[jax.Array]:
        return self.body(*args)


def match_attention(graph: Graph, module: Module) -> tuple[Graph, Info]:
    flow, ancestry, sizes = Flow(graph, module.sizes), Ancestry(graph), module.sizes
    scored: set[Var] = set()  # what is made from scores, and has not yet been applied to values

    def makes_scores(node: Node) -> bool:
        counts = [len(token_places(flow[x])) for x in (*node.inputs, *node.outputs)]
        return node.op == "dot_general" and counts == [1, 1, 2] and node.outputs[0] in flow.data

    def is_between(node: Node) -> bool:
        return node.outputs[0] in scored and not makes_scores(node)

    def match(editor: Editor, node: Node) -> Sequence[Atom] | None:
        sides = [
            i for i, atom in enumerate(node.inputs) if isinstance(atom, Var) and atom in scored
        ]
        if node.op != "dot_general" or len(sides) != 1 or not flow.mixers.get(node):
            if sides or (node.op == "dot_general" and makes_scores(node)):
                scored.update(node.outputs)
            return None
        between = ancestry.behind([node.inputs[sides[0]]], is_between)
        products = [ancestry.maker(var) for var in between.inputs if var in scored]
        found = _outline(node, sides[0], between, [x for x in products if x], flow, sizes)
        return found and editor.custom("attention", *found, [node.outputs[0].aval])

    graph, count = rewrite(graph, match)
    return graph, Info.of(count)


def _outline(
    node: Node, side: int, between: Graph, products: list[Node], flow: Flow, sizes: Sizes
) -> tuple[Attention, list[Atom]] | None:
    """`node` applies the weights, which are its operand `side`."""
    weights, v = node.inputs[side], node.inputs[1 - side]
    summed, shared = node.params["dimension_numbers"]
    key = Place(True, summed[side][0])
    queries = [place for place in token_places(flow[weights]) if place != key]
    if token_places(flow[v]) != [Place(True, summed[1 - side][0])] or len(queries) != 1:
        return None
    shape, v_shape = (sizes.shrunk(aval_of(x).shape) for x in (weights, v))
    if any(shape[axis] != 1 for axis in summed[side]):
        return None
    order = (*shared[side], *axes.others(len(shape), shared[side]))
    heads = np.arange(math.prod(shape)).reshape(shape).transpose(order).ravel()
    count = math.prod(v_shape[axis] for axis in shared[1 - side])
    v_order = (*shared[1 - side], *axes.others(len(v_shape), shared[1 - side]))
    values = Operand(
        v_order, math.prod(v_shape) // count, np.arange(count).repeat(len(heads) // count)
    )
    pairs = Pairs(queries[0], key, heads)

    terms, inputs = [], [v]
    for product in products:
        if (found := _term(product, between, pairs, flow, sizes)) is None:
            return None
        terms.append(found[0])
        inputs += found[1]
    scores = [product.outputs[0] for product in products]
    inputs += (extras := [var for var in between.inputs if var not in scores])
    places = {
        axes.moved(node, i, place, sizes) for i, x in enumerate(node.inputs) for place in flow[x]
    }
    return Attention(
        tuple(terms),
        values,
        pairs,
        side == 1,
        [frozenset(filter(None, places))],
        Graph((*scores, *extras), between.nodes, between.outputs),
        Graph(tuple(variables(inputs)), (*products, *between.nodes, node), node.outputs),
    ), inputs


def _term(
    product: Node, between: Graph, weights: Pairs, flow: Flow, sizes: Sizes
) -> tuple[Term, list[Atom]] | None:
    """Follows the elements of `product` to the weights, to learn which of its operands is `q`."""
    result = product.outputs[0]
    shape = sizes.shrunk(aval_of(result).shape)
    starts: list[Any] = [
        axes.moved(product, i, token_places(flow[x])[0], sizes)
        for i, x in enumerate(product.inputs)
    ]
    known: dict[Any, Any] = {result: (np.arange(math.prod(shape)).reshape(shape), starts)}
    for node in between.nodes:
        for i, atom in enumerate(node.inputs):
            if isinstance(atom, Var) and atom in known:
                elements, places = known[atom]
                places = [axes.moved(node, i, place, sizes) for place in places]
                if None not in places and (moved := _moved(node, elements, sizes)) is not None:
                    known.setdefault(node.outputs[0], (moved, places))
    elements, ends = known.get(between.outputs[0], (None, ()))
    if set(ends) != {weights.query, weights.key}:
        return None
    heads, first = elements.ravel()[weights.heads], ends.index(weights.query)

    summed, shared = product.params["dimension_numbers"]
    shapes = [sizes.shrunk(aval_of(x).shape) for x in product.inputs]
    free = [axes.others(len(shapes[i]), summed[i], shared[i]) for i in (0, 1)]
    counts = [math.prod(shapes[i][axis] for axis in free[i]) for i in (0, 1)]
    group, *own = np.unravel_index(heads, (math.prod(shape) // math.prod(counts), *counts))
    width = math.prod(shapes[0][axis] for axis in summed[0])
    q, k = (
        Operand((*shared[i], *free[i], *summed[i]), width, group * counts[i] + own[i])
        for i in (first, 1 - first)
    )
    scores = Pairs(starts[first], starts[1 - first], heads)
    return Term(q, k, scores), [product.inputs[first], product.inputs[1 - first]]


def _moved(node: Node, elements: np.ndarray, sizes: Sizes) -> np.ndarray | None:
    shape = sizes.shrunk(aval_of(node.outputs[0]).shape)
    if node.op in ("transpose", "reshape", "squeeze"):
        return elements.transpose(axes.order_of(node)).reshape(shape)
    if node.op == "broadcast_in_dim":
        added = axes.others(len(shape), node.params["broadcast_dimensions"])
        return np.broadcast_to(
            np.expand_dims(elements.transpose(axes.order_of(node)), added), shape
        )
    return np.broadcast_to(elements, shape) if node.op in axes.ELEMENTWISE else None
