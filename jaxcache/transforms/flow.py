"""Following the batch and the tokens through a graph, to find the nodes that mix them."""

from collections.abc import Mapping

from jax.extend.core import Literal, Var

from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.transforms import axes
from jaxcache.transforms.axes import Place, Places, Sizes, token_places
from jaxcache.transforms.module import Argument
from jaxcache.transforms.refusals import DeployError, refusal

_NOWHERE: Places = frozenset()


class Flow:
    """A value has a `Place` on each axis along which it differs from row to row, or token to token.

    Attributes:
        data: The values that depend on more than positions and weights.
        mixers: Each node that works across the tokens (true) or only the rows (false).
    """

    def __init__(self, graph: Graph, sizes: Sizes, given: Mapping[Var, Places] | None = None):
        self._graph, self._sizes = graph, sizes
        arguments = [var for var in graph.inputs if isinstance(var, Argument)]
        self.data: set[Var] = {var for var in arguments if not var.is_positions}
        self.mixers: dict[Node, bool] = {}
        self._places = {var: sizes.places_in(aval_of(var).shape) for var in graph.constants}
        self._places |= {var: var.places for var in arguments} | dict(given or {})
        for node in graph.nodes:
            if not self.data.isdisjoint(node.reads):
                self.data.update(node.outputs)
            places = self._follow(node)
            for i, var in enumerate(node.outputs):
                shape = getattr(var.aval, "shape", ())
                self._places[var] = sizes.places_in(shape) if places is None else places[i]

    def __getitem__(self, atom: Atom) -> Places:
        return self._places.get(atom, _NOWHERE) if isinstance(atom, Var) else _NOWHERE

    def fault(self, *, of_rows: bool = True) -> DeployError | None:
        """Why the graph cannot be run one token at a time, if it cannot."""
        for node in self._graph.nodes:
            if node in self.mixers and (of_rows or self.mixers[node]):
                return self.refusal_of(node)
        for node in self._graph.nodes:
            for var in node.outputs:
                count = len(token_places(self[var]))
                if count > 1 or (of_rows and len(self[var]) - count > 1):
                    return refusal(node, f"`{node.op}` pairs each token or row with every other")
        return None

    def refusal_of(self, mixer: Node) -> DeployError:
        what = "the tokens of a sequence" if self.mixers[mixer] else "the rows of a batch"
        hint = " (is dropout on?)" * (mixer.op == "random_bits")
        return refusal(mixer, f"`{mixer.op}` works across {what}{hint}")

    def _follow(self, node: Node) -> list[Places] | None:
        """The places in each result, unless the node is a mixer."""
        if node.op in ("attention", "recurrence"):
            return node.params["operation"].places
        sizes, found = self._sizes, set[Place]()
        crossed = [size for size in self._made(node, found) if sizes.holds(size)]
        if node.op == "reshape":
            for place in self[node.inputs[0]]:
                if (new := axes.moved(node, 0, place, sizes)) is None:
                    crossed.append(sizes[place.is_tokens])
                else:
                    found.add(new)
        else:
            # The size of a weight that was fused may hold a prime by chance.
            operands = node.inputs[:1] if node.op == "projection" else node.inputs
            for atom, links in zip(operands, axes.links(node), strict=False):
                pairs = zip(getattr(atom.aval, "shape", ()), links, strict=True)
                crossed += [size for size, to in pairs if to is None and sizes.holds(size)]
                found.update(
                    Place(place.is_tokens, to, place.inner)
                    for place in self[atom]
                    if (to := links[place.axis]) is not None
                )
        if crossed:
            self.mixers[node] = any(size % sizes.tokens == 0 for size in crossed)
            return None
        return [frozenset(found)] * len(node.outputs)

    def _made(self, node: Node, found: set[Place]) -> list[int]:
        """The sizes of the axes that `node` makes. Those that count the tokens go to `found`."""
        if node.op in axes.ELEMENTWISE or node.op in ("broadcast_in_dim", "reshape"):
            return []
        shape = getattr(node.outputs[0].aval, "shape", ()) if node.outputs else ()
        counted = counted_axes(node, self._sizes)
        found.update(Place(True, axis) for axis in counted)
        if node.op == "iota":
            return [] if counted else [shape[node.params["dimension"]]]
        linked = (to for links in axes.links(node) for to in links if to is not None)
        return [shape[axis] for axis in axes.others(len(shape), linked, counted)]


def counted_axes(node: Node, sizes: Sizes) -> dict[int, int]:
    """The axes on which `node` counts the tokens off, as `arange(n)` and `table[:n]` do.

    For each, the number that it starts from.
    """
    if node.op not in ("iota", "slice", "dynamic_slice"):
        return {}
    shape = aval_of(node.outputs[0]).shape
    if node.op == "iota":
        axis = node.params["dimension"]
        return {axis: 0} if shape[axis] == sizes.tokens else {}
    if set(node.params.get("strides") or ()) - {1}:
        return {}
    known = [int(x.val) for x in node.inputs[1:] if isinstance(x, Literal)]
    starts, table = node.params.get("start_indices", known), aval_of(node.inputs[0]).shape
    return {
        axis: start
        for axis, start in enumerate(starts if len(starts) == len(shape) else ())
        # Where the end of a table starts depends on the length of the text.
        if shape[axis] == sizes.tokens != table[axis]
        and (start == 0 or 0 < start < table[axis] - sizes.tokens)
    }
