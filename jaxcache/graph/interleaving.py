"""Ordering a training step so that each gradient is consumed as soon as it exists.

Products, control flow and effects are anchors, and keep their order. Every other operation runs
when an anchor needs it, when it finishes an output, or when it frees more than it takes.
"""

import dataclasses
from collections import defaultdict

from jax.extend.core import Var

from jaxcache.graph import ops
from jaxcache.graph.graph import Graph, Node, aval_of, nbytes, variables
from jaxcache.graph.order import preparations


def anchors_of(graph: Graph, prepared: set[Node]) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if node not in prepared and (node.op in ops.CONTRACTIONS or node.bodies or node.eqn.effects)
    ]


def interleave(graph: Graph) -> Graph:
    prepared = preparations(graph)
    anchors = {node: time for time, node in enumerate(anchors_of(graph, prepared))}
    readers: defaultdict[Var, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for var in node.reads:
            readers[var].append(node)
    needed_at = _needed_at(graph, anchors, prepared, readers)
    ready = _ready_at(graph, anchors, prepared, readers, needed_at)

    outputs, families = set(variables(graph.outputs)), _families(graph, anchors)
    # A weight and its moments are updated together, when the last of them can be.
    finishing = [n for n in graph.nodes if n not in needed_at and not outputs.isdisjoint(n.outputs)]
    family_ready: defaultdict[int, int] = defaultdict(lambda: -1)
    for node in finishing:
        family_ready[families[node]] = max(family_ready[families[node]], ready[node])
    ready |= {node: family_ready[families[node]] for node in finishing}
    ends: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        # A norm's terms are taken while each gradient is at hand.
        is_reduction = node.op in ops.REDUCTIONS
        sums_up = is_reduction and not (node in needed_at and aval_of(node.outputs[0]).shape)
        if node not in anchors and (sums_up or not outputs.isdisjoint(node.outputs)):
            ends[ready[node]].append(node)

    order = _Order(graph, readers, outputs, anchors, ready)
    for anchor, time in anchors.items():
        order.pull(anchor, time)
        for end in sorted(ends[time], key=families.__getitem__):
            order.pull(end, time)
    for end in sorted(ends[-1], key=families.__getitem__):
        order.pull(end, len(anchors))
    return dataclasses.replace(graph, nodes=tuple(order.nodes))


def _needed_at(
    graph: Graph, anchors: dict[Node, int], prepared: set[Node], readers: dict[Var, list[Node]]
) -> dict[Node, int]:
    """The anchor that each node runs for: the last, if it only prepares an argument for each."""
    needed_at = dict(anchors)
    for node in reversed(graph.nodes):
        times = [needed_at[r] for var in node.outputs for r in readers[var] if r in needed_at]
        if times and node not in anchors:
            needed_at[node] = max(times) if node in prepared else min(times)
    return needed_at


def _ready_at(
    graph: Graph,
    anchors: dict[Node, int],
    prepared: set[Node],
    readers: dict[Var, list[Node]],
    needed_at: dict[Node, int],
) -> dict[Node, int]:
    """The anchor after which each node can run, or -1.

    An update also waits for the last anchor that needs the old weight, which it will overwrite.
    """

    def last_need(var: Var) -> int:
        return max((needed_at.get(r, -1) for r in readers[var] if r.op != "slice"), default=-1)

    held = {var: last_need(var) for var in graph.inputs if getattr(var.aval, "shape", ())}
    exists: dict[Var, int] = {}
    ready = {}
    for node in graph.nodes:
        time = anchors.get(node, max((exists.get(var, -1) for var in node.reads), default=-1))
        if node.op == "slice" and node in prepared and node.reads and node.reads[0] in held:
            held[node.outputs[0]] = max(held[node.reads[0]], last_need(node.outputs[0]))
        elif node not in needed_at:
            time = max([time, *(held.get(var, -1) for var in node.reads)])
        ready[node] = time
        exists.update(dict.fromkeys(node.outputs, time))
    return ready


def _families(graph: Graph, anchors: dict[Node, int]) -> dict[Node, int]:
    """Numbers the nodes so that those which work on one leaf, or one block of it, are together."""
    parent = list(range(len(graph.nodes)))

    def root(i: int) -> int:
        while parent[i] != i:
            parent[i] = i = parent[parent[i]]
        return i

    first: dict[Var, int] = {}
    for i, node in enumerate(graph.nodes):
        first.update(dict.fromkeys(node.outputs, i))
        if node in anchors or not (shape := getattr(node.outputs[0].aval, "shape", ())):
            continue
        for var in node.reads:
            if aval_of(var).shape == shape:
                low, high = sorted((root(first.setdefault(var, i)), root(i)))
                parent[high] = low
    return {node: root(i) for i, node in enumerate(graph.nodes)}


class _Order:
    def __init__(
        self,
        graph: Graph,
        readers: dict[Var, list[Node]],
        outputs: set[Var],
        anchors: dict[Node, int],
        ready: dict[Node, int],
    ) -> None:
        self.nodes: dict[Node, None] = {}
        self._readers, self._outputs, self._anchors, self._ready = readers, outputs, anchors, ready
        self._maker = {var: node for node in graph.nodes for var in node.outputs}
        self._unread = {var: len(readers[var]) for var in self._maker}
        self._missing = {node: sum(v in self._maker for v in node.reads) for node in graph.nodes}
        self._depth: dict[Node, int] = {}
        for node in graph.nodes:
            self._depth[node] = 1 + max(map(self._depth.__getitem__, self._makers(node)), default=0)
        self._possible: list[Node] = []

    def pull(self, wanted: Node, time: int) -> None:
        """Runs `wanted` after all that it needs, then whatever frees memory."""
        pending = [wanted]
        while pending:
            if (node := pending[-1]) in self.nodes:
                pending.pop()
            elif self._missing[node]:
                # The deepest operand goes first, so that a shallow one does not wait through it.
                missing = (maker for maker in self._makers(node) if maker not in self.nodes)
                pending.append(max(missing, key=self._depth.__getitem__))
            else:
                self._run(pending.pop())
        while self._possible:
            node = self._possible.pop()
            if node not in self.nodes and self._ready[node] <= time and self._frees_memory(node):
                self._run(node)

    def _makers(self, node: Node) -> list[Node]:
        return [self._maker[var] for var in node.reads if var in self._maker]

    def _run(self, node: Node) -> None:
        self.nodes[node] = None
        for var in node.reads:
            if var in self._unread:
                self._unread[var] -= 1
        for var in node.outputs:
            for reader in self._readers[var]:
                self._missing[reader] -= 1
                if not self._missing[reader] and reader not in self._anchors:
                    self._possible.append(reader)

    def _frees_memory(self, node: Node) -> bool:
        spent = (v for v in node.reads if self._unread.get(v) == 1 and v not in self._outputs)
        return sum(map(nbytes, spent)) >= sum(map(nbytes, node.outputs))
