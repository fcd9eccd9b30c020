"""Getting the values that a function makes off the device while they wait for their next use.

A cheap one is dropped and computed again. Any other is stored, and fetched like an argument.
"""

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxcache.graph import ops, work
from jaxcache.graph.control import is_control_flow
from jaxcache.graph.graph import (
    Atom,
    Graph,
    Node,
    copy_node,
    like,
    nbytes,
    pruned,
    renamed,
    variables,
)
from jaxcache.graph.liveness import device_bytes
from jaxcache.graph.order import preparations

_REPEATABLE = (
    ops.ELEMENTWISE
    | ops.VIEWS
    | ops.GENERATORS
    | ops.REDUCTIONS
    | ops.CONTRACTIONS
    | ops.RANDOM
    | ops.REARRANGEMENTS
)
_LONGEST_RECIPE = 48  # operations
# The cast of a weight is worth more to make again: its update will need the weight then anyway.
_PREPARED_LEEWAY = 5
_ROW_READS = ("slice", "dynamic_slice", "gather")


class Wait(NamedTuple):
    """A long stretch between two uses of a value, by the positions of their nodes."""

    start: int
    end: int
    var: Var


class Evicted(NamedTuple):
    graph: Graph
    spills: dict[Var, Var]  # each offloaded variable that the graph reads, and what it stores
    repeats: dict[Node, Var]  # each node that computes a value again, and that value


class Evictions:
    """What could leave the device in one graph, wherever its arguments lie.

    Time is counted in the bytes that pass through the device. A wait is long if over `patience`
    pass besides the value's own size. Values under `small_bytes` never leave.
    """

    def __init__(self, graph: Graph, patience: int, small_bytes: int) -> None:
        self.graph = graph
        self._patience, self._small_bytes = patience, small_bytes
        self._inputs = {*graph.inputs, *graph.constants}
        self._outputs = set(variables(graph.outputs))
        self._maker = {var: node for node in graph.nodes for var in node.outputs}
        self._prepared = preparations(graph)
        self._clock = self._clock_of(graph.nodes)
        self._last_use: dict[Var, int] = {}
        self._waits: list[Wait] = []
        for step, node in enumerate(graph.nodes):
            for var in node.reads:
                before = self._last_use.get(var)
                if before is not None and self._is_long(self._clock, before, step, var):
                    self._waits.append(Wait(before, step, var))
                if before is not None:
                    self._last_use[var] = step
            self._last_use.update(dict.fromkeys(node.outputs, step))
        self._waits = [w for w in self._waits if device_bytes(w.var) >= small_bytes]
        self._waits.sort(key=lambda wait: wait.start)

        first_waits = {wait.var: wait for wait in reversed(self._waits)}
        self._recipes: dict[Var, set[Node]] = {}
        self._costly: set[Var] = set()
        for var in self._maker:
            if var in first_waits:
                if (recipe := self._recipe(first_waits[var])) is None:
                    self._costly.add(var)
                else:
                    self._recipes[var] = recipe

    def choose(self, room: int, fixed: Collection[Var]) -> frozenset[Var]:
        """The values to evict so that those which wait take at most `room`. `fixed` ones stay.

        Those that can be computed again go first, and then the one that is needed last.
        """
        evicted: set[Var] = set()
        best: list[tuple[bool, int, int]] = []
        ending: list[tuple[int, int]] = []
        holding: set[int] = set()
        held = 0
        for number, (start, end, var) in enumerate(self._waits):
            if var in evicted or var in fixed:
                continue
            while ending and ending[0][0] <= start:
                if (over := heapq.heappop(ending)[1]) in holding:
                    holding.remove(over)
                    held -= nbytes(self._waits[over].var)
            heapq.heappush(ending, (end, number))
            heapq.heappush(best, (var in self._costly, -end, number))
            holding.add(number)
            held += nbytes(var)
            while held > room and best:
                if (victim := heapq.heappop(best)[2]) in holding:
                    holding.remove(victim)
                    held -= nbytes(self._waits[victim].var)
                    evicted.add(self._waits[victim].var)
        return frozenset(evicted)

    def apply(self, evicted: Collection[Var], offloaded: Collection[Var]) -> Evicted:
        """The graph without the `evicted` values in their waits, for `offloaded` inputs."""
        nodes, repeats = self._recompute({var for var in evicted if var in self._recipes})
        graph = pruned(dataclasses.replace(self.graph, nodes=tuple(nodes)))
        return self._spill(graph, self._costly.intersection(evicted), set(offloaded), repeats)

    def _clock_of(self, nodes: Iterable[Node]) -> list[int]:
        """The time before each node, and after the last."""

        def ticks(node: Node) -> int:
            made = sum(map(nbytes, node.outputs))
            read = sum(nbytes(var) for var in node.reads if var in self._inputs)
            is_product = node.op in ops.CONTRACTIONS or bool(node.bodies)
            is_stored = is_product or not self._outputs.isdisjoint(node.outputs)
            return (min(read, made) if node.op in _ROW_READS else read) + made * is_stored

        return list(itertools.accumulate(map(ticks, nodes), initial=0))

    def _is_long(self, clock: Sequence[int], start: int, end: int, var: Var) -> bool:
        return clock[end] - clock[start + 1] > self._patience + nbytes(var)

    def _recipe(self, wait: Wait) -> set[Node] | None:
        """The nodes that make a value from ones that are kept anyway, if that beats storing it."""
        if wait.var in self._outputs:  # It is stored anyway, perhaps over what it was made from.
            return None
        leeway = _PREPARED_LEEWAY if self._maker[wait.var] in self._prepared else 1
        allowed = leeway * 2 * nbytes(wait.var) / work.LINK_BYTES_PER_SECOND
        recipe: set[Node] = set()
        pending = [self._maker[wait.var]]
        while pending:
            if (node := pending.pop()) in recipe:
                continue
            recipe.add(node)
            if node.op not in _REPEATABLE or node.eqn.effects:
                return None
            allowed -= work.seconds(node)
            for var in node.reads:
                if var in self._inputs:
                    size = nbytes(node.outputs[0] if node.op in _ROW_READS else var)
                    allowed -= size / work.LINK_BYTES_PER_SECOND
                elif not self._is_kept(var, (wait.start + wait.end) // 2):
                    pending.append(self._maker[var])
            if allowed < 0 or len(recipe) > leeway * _LONGEST_RECIPE:
                return None
        return recipe

    def _is_kept(self, var: Var, step: int) -> bool:
        is_small = nbytes(var) < self._small_bytes
        return is_small or (var in self._costly and self._last_use[var] > step)

    def _recompute(self, dropped: set[Var]) -> tuple[list[Node], dict[Var, Var]]:
        nodes: list[Node] = []
        repeats: dict[Var, Var] = {}
        latest: dict[Var, Var] = {}
        touched: dict[Var, int] = {}

        def is_at_hand(var: Var, step: int) -> bool:
            if var not in dropped and self._last_use.get(var, step) >= step:
                return True
            return not self._is_long(self._clock, touched[var], step, var)

        def rewired(node: Node, step: int, outputs: tuple[Var, ...]) -> Node:
            touched.update(dict.fromkeys((*node.reads, *node.outputs), step))
            if outputs is node.outputs and not any(var in latest for var in node.reads):
                return node
            return Node(node.eqn, renamed(latest, node.inputs), outputs, node.bodies)

        def remake(var: Var, step: int, recipe: set[Node]) -> None:
            pending = [var]
            while pending:
                node = self._maker[pending[-1]]
                missing = (v for v in node.reads if self._maker.get(v) in recipe)
                if (
                    operand := next((v for v in missing if not is_at_hand(v, step)), None)
                ) is not None:
                    pending.append(operand)
                    continue
                pending.pop()
                nodes.append(rewired(node, step, tuple(map(like, node.outputs))))
                latest.update(zip(node.outputs, nodes[-1].outputs, strict=True))
                repeats.update(zip(nodes[-1].outputs, node.outputs, strict=True))

        for step, node in enumerate(self.graph.nodes):
            for var in node.reads:
                if var in dropped and not is_at_hand(var, step):
                    remake(var, step, self._recipes[var])
            nodes.append(rewired(node, step, node.outputs))
        return nodes, repeats

    def _spill(
        self, graph: Graph, spilled: set[Var], offloaded: set[Var], repeats: dict[Var, Var]
    ) -> Evicted:
        """Stores the `spilled` values, and fetches an array once for uses that are close."""
        clock = self._clock_of(graph.nodes)
        visits: defaultdict[Var, list[list[int]]] = defaultdict(list)
        for step, node in enumerate(graph.nodes):
            for var in (*node.reads, *node.outputs):
                if var in spilled or var in offloaded:
                    runs = visits[var]
                    if not runs or self._is_long(clock, runs[-1][-1], step, var):
                        runs.append([])
                    runs[-1].append(step)

        spills: dict[Var, Var] = {}
        copies: defaultdict[int, list[Node]] = defaultdict(list)
        replaced: defaultdict[int, dict[Atom, Var]] = defaultdict(dict)
        for var, runs in visits.items():
            away = var
            if var in spilled and (runs := runs[1:]):
                spills[away := like(var)] = var
            for run in runs:
                whole = [step for step in run if not _reads_a_part(graph.nodes[step], var)]
                near = like(var) if len(whole) > 1 else away
                if near is not away:
                    copies[whole[0]].append(copy_node(away, near))
                for step in run:
                    replaced[step][var] = near if whole and whole[0] <= step <= whole[-1] else away
        nodes: list[Node] = []
        for step, node in enumerate(graph.nodes):
            if names := replaced.get(step):
                node = Node(node.eqn, renamed(names, node.inputs), node.outputs, node.bodies)
            nodes += (*copies.get(step, ()), node)
        again = {n: repeats[n.outputs[0]] for n in nodes if n.outputs and n.outputs[0] in repeats}
        return Evicted(dataclasses.replace(graph, nodes=tuple(nodes)), spills, again)


def _reads_a_part(node: Node, var: Var) -> bool:
    return is_control_flow(node) or (node.op in _ROW_READS and node.inputs[0] is var)
