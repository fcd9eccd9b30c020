"""Cutting a graph into stages, by the bytes that they move."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxcache.graph import ops
from jaxcache.graph.control import body_operands, is_control_flow, split_operands
from jaxcache.graph.graph import Atom, Graph, Node, copy_node, like, nbytes, variables
from jaxcache.graph.order import delay_preparation
from jaxcache.graph.patches import Patch, as_patch
from jaxcache.graph.rows import as_row_read
from jaxcache.graph.slicing import Assembly
from jaxcache.memory.stored import Tier
from jaxcache.streaming.drafts import Draft, Overwrites, Step, rows_at
from jaxcache.streaming.linking import link
from jaxcache.streaming.schedule import Fetch, Schedule, Store

# A rewritten graph's `stage_bytes` is one block. A stage has room for a block of a weight and of
# its two moments, and its products make no more than that.
_BLOCKS_PER_STAGE = 3
_ALONE_BYTES = 1 << 20


class Grain(NamedTuple):
    """How finely to cut."""

    stage_bytes: int  # a stage fetches at most this much, unless one operation needs more
    hoist_bytes: int  # a loop's unchanging operands are fetched once if they take at most this


class Output(NamedTuple):
    """Where one of the function's outputs goes."""

    tier: Tier | None = "device"  # None for an input that is returned where it lies
    assembly: Assembly | None = None
    into: Var | None = None  # a donated input that it may overwrite

    @property
    def is_stored(self) -> bool:
        return self.tier in ("host", "disk") or self.assembly is not None


class Rewriting(NamedTuple):
    """What was done to a graph to keep its own values within a budget. See `Evicted`."""

    spills: Mapping[Var, tuple[Var, Tier]]
    repeats: Mapping[Node, Var]


def cut(
    graph: Graph,
    offloaded: Collection[Var],
    grain: Grain,
    outputs: Sequence[Output] | None = None,
    rewriting: Rewriting | None = None,
) -> Schedule:
    """Cuts `graph`, whose `offloaded` inputs are not on the device."""
    wanted = with_atoms(outputs or [Output()] * len(graph.outputs), graph)
    spills = rewriting.spills if rewriting else {}
    stored = {source for source, _ in spills.values()}
    stored.update(*(variables(own) for out, own in wanted if out.is_stored))
    in_place = {v for out, own in wanted if out.into and not out.is_stored for v in variables(own)}
    patches = {} if rewriting else _patches(graph, wanted)
    stored.difference_update(node.outputs[0] for node in patches)
    cutter = _Cutter(frozenset((*offloaded, *spills)), stored, in_place, grain, rewriting)
    for node in graph.nodes:
        if node in patches:
            cutter.add_patched(node, patches[node])
        else:
            cutter.add(node)
    results = [cutter.deliver(output, own) for output, own in wanted]
    stages = link(
        cutter.drafts,
        cutter.stores,
        variables(results),
        offloaded=cutter.offloaded,
        spills=spills,
        lag=bool(rewriting and grain.stage_bytes),
    )
    return Schedule(
        graph.inputs, cutter.offloaded, graph.constants, stages, tuple(results), bool(rewriting)
    )


def with_atoms(outputs: Sequence[Output], graph: Graph) -> list[tuple[Output, list[Atom]]]:
    """Each output with its one value among the graph's, or its blocks."""
    atoms = iter(graph.outputs)
    counts = (len(output.assembly.starts) if output.assembly else 1 for output in outputs)
    return [(out, list(itertools.islice(atoms, n))) for out, n in zip(outputs, counts, strict=True)]


def _patches(graph: Graph, wanted: list[tuple[Output, list[Atom]]]) -> dict[Node, Patch]:
    """The updates that are a donated host array's last use, and make the output in its place."""
    counts = Counter(map(id, graph.outputs))
    pairs = {(out.into, own[0]) for out, own in wanted if out.into and out.tier == "host"}
    last_use = {var: node for node in graph.nodes for var in node.reads} if pairs else {}
    updates = (
        node
        for old, new in pairs
        if (node := last_use.get(old)) and node.op in ops.UPDATES
        if (node.inputs[0], node.outputs[0]) == (old, new) and counts[id(new)] == 1
    )
    return {node: patch for node in updates if (patch := as_patch(node))}


class _Cutter:
    def __init__(
        self,
        offloaded: frozenset[Var],
        stored: set[Var],
        in_place: set[Var],
        grain: Grain,
        rewriting: Rewriting | None,
    ) -> None:
        self.offloaded = offloaded
        self.drafts = [Draft()]
        self.stores: dict[Var, list[Store]] = {}
        self._spills = rewriting.spills if rewriting else {}
        self._rewriting = rewriting
        self._stored, self._in_place = stored, in_place
        self._grain = grain
        self._maker: dict[Var, Draft] = {}
        self._delivered: set[Var] = set()
        self._patched: dict[Var, Var] = {}
        for away, (source, tier) in self._spills.items():
            self.stores[source] = [Store(source, away, tier)]

    def add(self, node: Node) -> None:
        away = [var for var in node.reads if var in self.offloaded]
        if self._rewriting and self._must_begin_a_stage(node, away):
            self._open([])
        if away and is_control_flow(node) and self._too_large_to_hoist(node):
            self._descend(node)
        elif away and away[0] is node.inputs[0] and (read := as_row_read(node)):
            if len(away) > 1:  # the row numbers are offloaded too, and must come first
                numbers = map(self._on_device, node.inputs[1:])
                self.add(dataclasses.replace(node, inputs=(node.inputs[0], *numbers)))
                return
            if self._maker.get(read.start) is self.drafts[-1]:  # type: ignore[arg-type]
                self._open([])
            fetch = Fetch(away[0], read.rows if read.rest else like(read.rows), read.start)
            # A fetched array is only lent to its stage, so rows that are the result get copied.
            self._append(read.rest or [copy_node(fetch.target, read.rows)], [fetch])
        else:
            self._append([node], [Fetch(var, var) for var in away])

    def add_patched(self, node: Node, patch: Patch) -> None:
        """Only what `node` changes goes back to the host, as a cache's new slots do."""
        old, new = variables([node.inputs[0], node.outputs[0]])
        # The update is a copy of what is fetched, so each one in a stage takes twice its size.
        if nbytes(old) >= _ALONE_BYTES and old not in self.drafts[-1].fetches:
            self._open([])
        self._patched[new] = old
        self.stores[patch.blocks], self.stores[patch.corners] = (
            [Store(patch.blocks, old, "host", patch.corners)],
            [],
        )
        fetches = [Fetch(var, var) for var in node.reads if var in self.offloaded]
        self._append([node, *patch.nodes], fetches)

    def deliver(self, output: Output, atoms: list[Atom]) -> Atom:
        """What stands for an output, in its tier and in a buffer that no other output has."""
        tier, assembly, into = output
        if tier is None:
            return atoms[0]
        if assembly is not None:
            blocks = [self._made(atom) for atom in atoms]
            placed = list(zip(blocks, assembly.starts, strict=True))
            target = self._in_place_of(into, placed) or like(assembly.whole)
            for block, start in placed:
                self.stores.setdefault(block, []).append(Store(block, target, tier, start))
            return target
        (atom,) = atoms
        if isinstance(atom, Var) and atom in self._patched:
            return self._patched[atom]
        if tier == "device":
            is_free = isinstance(atom, Var) and atom not in self._delivered
            var = atom if is_free and atom not in self.offloaded else self._copied(atom)
            assert isinstance(var, Var)
            self._delivered.add(var)
            return var
        stores = self.stores.setdefault(var := self._made(atom), [])
        # An output that is read again later is stored once for both.
        spills = (s for s in stores if s.target in self._spills and s.target not in self._delivered)
        if (spill := next(spills, None)) is not None:
            stores[stores.index(spill)] = spill._replace(tier=tier)
            self._delivered.add(spill.target)
            return spill.target
        stores.append(Store(var, like(var), tier))
        return stores[-1].target

    def _must_begin_a_stage(self, node: Node, away: list[Var]) -> bool:
        assert self._rewriting is not None
        draft = self.drafts[-1]
        # A value cannot be fetched before it has left, and XLA would merge a repeat with its first.
        earlier = [self._spills[var][0] for var in away if var in self._spills]
        earlier += variables([self._rewriting.repeats.get(node)])
        if any(self._maker.get(var) is draft for var in earlier):
            return True
        if not draft.product_bytes:
            return False
        # Unless a product that reads a weight is sure to be over, XLA updates a copy of the weight.
        if any(
            var in self._in_place and nbytes(var) * 16 > draft.product_bytes for var in node.outputs
        ):
            return True
        if node.op not in ops.CONTRACTIONS:
            return False
        # Within a stage the order is the compiler's, so stages are kept short.
        products = draft.product_bytes + nbytes(node.outputs[0])
        return products > _BLOCKS_PER_STAGE * self._grain.stage_bytes

    def _in_place_of(self, base: Var | None, blocks: list[tuple[Var, int]]) -> Var | None:
        """Takes `base` as the target of these blocks and their first rows, if it is free."""
        if base is None or base in self._delivered:
            return None
        writes = [(self._maker[block], rows_at(start, block)) for block, start in blocks]
        if not self._overwrites.is_safe(base, writes):
            return None
        self._delivered.add(base)
        return base

    @functools.cached_property
    def _overwrites(self) -> Overwrites:
        return Overwrites(self.drafts)

    def _append(self, nodes: list[Node], fetches: list[Fetch]) -> None:
        leaving = sum([nbytes(v) for node in nodes for v in node.outputs if v in self._stored])
        step = Step(nodes, fetches, leaving)
        if not (fetches or leaving):
            pass
        elif self._rewriting:
            limit = _BLOCKS_PER_STAGE * self._grain.stage_bytes * 17 // 16
            if not self.drafts[-1].has_room_each_way(step, limit):
                self._open([])
        elif not self.drafts[-1].has_room(step, self._grain.stage_bytes):
            self._end_where_the_last_ended(step)
            if not self.drafts[-1].has_room(step, self._grain.stage_bytes):
                self._open([])
        self._extend([step])

    def _end_where_the_last_ended(self, step: Step) -> None:
        # Layers that share a jitted function share its equations. Ending a stage where the one
        # before ended in its layer makes stages repeat, and so share executables.
        steps = [*self.drafts.pop().steps, step]
        again = (i for i, s in enumerate(steps) if s.nodes[0].eqn is steps[0].nodes[0].eqn)
        end = max(again) or len(steps) - 1
        self._open(steps[:end])
        self._open(steps[end:-1])

    def _open(self, steps: list[Step], bodies: tuple[Schedule, ...] = ()) -> None:
        self.drafts.append(Draft(bodies=bodies))
        self._extend(steps)

    def _extend(self, steps: list[Step]) -> None:
        draft = self.drafts[-1]
        for step in steps:
            draft.append(step)
            for node in step.nodes:
                for var in node.outputs:
                    self._maker[var] = draft

    def _made(self, atom: Atom) -> Var:
        """`atom` as the result of a stage, which can store it."""
        if isinstance(atom, Var) and atom in self._maker:
            return atom
        return self._copied(atom, stored=True)

    def _copied(self, atom: Atom, stored: bool = False) -> Var:
        copy = like(atom)
        if stored:
            self._stored.add(copy)
        self.add(copy_node(atom, copy))
        return copy

    def _on_device(self, atom: Atom) -> Atom:
        return self._copied(atom) if isinstance(atom, Var) and atom in self.offloaded else atom

    def _too_large_to_hoist(self, node: Node) -> bool:
        sizes = [
            nbytes(a) if isinstance(a, Var) and a in self.offloaded else 0 for a in node.inputs
        ]
        fixed, _, stacked = split_operands(node, sizes)
        repeated = 0 if node.op == "cond" else sum(map(sum, fixed))
        once = sum(fixed[0]) if node.op == "cond" else sum(stacked)
        if repeated > once:
            return repeated + once > self._grain.hoist_bytes
        return once > self._grain.stage_bytes and node.params.get("length") != 0

    def _descend(self, node: Node) -> None:
        fixed, _, stacked = split_operands(node, range(len(node.inputs)))
        handed_on = {*stacked, *(i for positions in fixed for i in positions)}
        inputs = [a if i in handed_on else self._on_device(a) for i, a in enumerate(node.inputs)]
        bodies = []
        for body, outer in zip(node.bodies, body_operands(node, inputs), strict=True):
            away = [var for var, a in outer.items() if isinstance(a, Var) and a in self.offloaded]
            bodies.append(cut(delay_preparation(body), away, self._grain))
        self._open([Step([dataclasses.replace(node, inputs=tuple(inputs))], [])], tuple(bodies))
        self._open([])
