"""A traced call as the planner sees it, and the rewritten forms of it that a budget may need."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jax.extend.core import Var

from jaxcache.graph import ops
from jaxcache.graph.graph import Graph, Node, nbytes
from jaxcache.graph.interleaving import interleave
from jaxcache.graph.slicing import Assembly, slice_graph
from jaxcache.memory.stored import Tier
from jaxcache.streaming.evictions import Evictions

_MOST_BLOCKS = 1024  # in all of a call's arguments, at the finest


class Rewritten(NamedTuple):
    """The call in blocks and in a training step's order, with what could leave the device."""

    evictions: Evictions
    assemblies: tuple[Assembly | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A traced call, wherever its arguments lie. Inputs and outputs are known by position."""

    graph: Graph
    sizes: tuple[int, ...]  # bytes per device of each input; 0 for a repeat of an earlier array
    donated: frozenset[int]
    replaces: Mapping[int, int]  # the input whose tier an output lands in
    destinations: Mapping[int, Tier]  # for outputs that are sent to a tier of their own
    host_bytes: int | None  # the host's budget, which values that wait there must keep to
    platform: str | None  # as `lax.platform_dependent` names it; None if it could be any
    is_staged: bool  # whether it runs stage by stage even with nothing on disk
    _rewritten: dict[int, Rewritten] = dataclasses.field(default_factory=dict)

    def rewritten(self, block_bytes: int) -> Rewritten:
        if block_bytes not in self._rewritten:
            changed = [o for o in (*self.replaces, *self.destinations) if not self.is_kept(o)]
            graph, assemblies = slice_graph(self.graph, block_bytes, set(changed), self.platform)
            small = max(min(self._largest_product or block_bytes, 8 * block_bytes) // 256, 1)
            evictions = Evictions(interleave(graph), 2 * block_bytes, small)
            self._rewritten[block_bytes] = Rewritten(evictions, assemblies)
        return self._rewritten[block_bytes]

    def is_kept(self, output: int) -> bool:
        """Whether an output is an input that stays where it lies."""
        i = self.replaces.get(output)
        return i is not None and self.graph.outputs[output] is self.graph.inputs[i]

    @functools.cached_property
    def state_bytes(self) -> int:
        return sum(self.sizes) + sum(nbytes(self.graph.outputs[o]) for o in self.destinations)

    @functools.cached_property
    def finest_block(self) -> int:
        """Smaller blocks would save little beside what one product needs, and be very many."""
        return max(self._largest_product // 16, self.state_bytes // _MOST_BLOCKS, 256)

    @functools.cached_property
    def _largest_product(self) -> int:
        products = (n for n in _all_nodes(self.graph) if n.op in ops.CONTRACTIONS)
        return max((max(map(nbytes, (*n.inputs, *n.outputs))) for n in products), default=0)


def overwriting(graph: Graph, pairs: Iterable[tuple[Var, Var]]) -> set[Var]:
    """Of these results and donated inputs, the results that can be written over their input."""
    made, last_read = {}, {}
    for step, node in enumerate(graph.nodes):
        for var in node.outputs:
            made[var] = step
        for var in node.reads:
            last_read[var] = step
    return {new for new, old in pairs if made.get(new, -1) >= last_read.get(old, 0)}


def _all_nodes(graph: Graph) -> Iterable[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from _all_nodes(body)
