"""A graph cut into stages, each with the arrays that it must fetch first."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jaxcache.graph.control import is_control_flow, split_operands
from jaxcache.graph.graph import Atom, Graph, Node, nbytes, splice, variables
from jaxcache.graph.order import delay_preparation
from jaxcache.graph.rows import as_row_read
from jaxcache.memory.sizes import format_size
from jaxcache.memory.stored import Tier


class Grain(NamedTuple):
    """How finely to cut."""

    stage_bytes: int  # a stage fetches at most this much, unless one operation needs more
    hoist_bytes: int  # a loop's unchanging operands are fetched once if they take at most this


class Fetch(NamedTuple):
    """Brings `source` to the device as `target`: whole, or the rows at `start` (see `RowRead`)."""

    source: Var
    target: Var
    start: int | Var | None = None


class Store(NamedTuple):
    """Sends `source` off the device, as `target`."""

    source: Var
    target: Var
    tier: Tier


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """Work that runs once its fetches have arrived.

    `graph` takes `operands`, then the fetched arrays. A stage with `bodies` is instead one loop or
    branch that hands its offloaded operands on, unfetched, to the schedules of its bodies.
    """

    graph: Graph
    fetches: tuple[Fetch, ...]
    stores: tuple[Store, ...]
    dead: tuple[Var, ...]  # not needed after this stage
    bodies: tuple["Schedule", ...]

    @property
    def operands(self) -> tuple[Var, ...]:
        return self.graph.inputs[: len(self.graph.inputs) - len(self.fetches)]

    @functools.cached_property
    def fetched_bytes(self) -> int:
        return sum(nbytes(fetch.target) for fetch in self.fetches)

    @functools.cached_property
    def row_numbers(self) -> frozenset[Var]:
        """The values that say which rows to fetch."""
        return frozenset(variables(fetch.start for fetch in self.fetches))

    def __repr__(self) -> str:
        if self.bodies:
            return f"Stage({self.graph.nodes[0].op} over {[list(b.stages) for b in self.bodies]})"
        fetched = format_size(self.fetched_bytes)
        return f"Stage({len(self.graph.nodes)} operations, fetches {fetched})"


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """A graph as stages in running order."""

    inputs: tuple[Var, ...]
    offloaded: frozenset[Var]
    constants: Mapping[Var, Any]
    stages: tuple[Stage, ...]
    outputs: tuple[Atom, ...]


def cut(
    graph: Graph,
    offloaded: Collection[Var],
    grain: Grain,
    destinations: Mapping[int, Tier | None] = {},
) -> Schedule:
    """Cuts `graph`, whose `offloaded` inputs are not on the device.

    Outputs end on the device, unless `destinations` gives their position another tier, or None for
    an input that is to be returned where it lies.
    """
    stored = {
        atom
        for i, atom in enumerate(graph.outputs)
        if destinations.get(i) in ("host", "disk") and isinstance(atom, Var)
    }
    cutter = _Cutter(frozenset(offloaded), stored, grain)
    for node in graph.nodes:
        cutter.add(node)
    outputs = []
    for i, atom in enumerate(graph.outputs):
        tier = destinations.get(i, "device")
        outputs.append(atom if tier is None else cutter.deliver(atom, tier))
    stages = _link(cutter, variables(outputs))
    return Schedule(graph.inputs, cutter.offloaded, graph.constants, stages, tuple(outputs))


class _Step(NamedTuple):
    """Nodes that stay together, what they need fetched, and the bytes that they send away."""

    nodes: list[Node]
    fetches: list[Fetch]
    leaving: int = 0


@dataclasses.dataclass
class _Draft:
    steps: list[_Step] = dataclasses.field(default_factory=list)
    bodies: tuple[Schedule, ...] = ()
    fetches: dict[Var, Fetch] = dataclasses.field(default_factory=dict)
    moved_bytes: int = 0
    largest_move: int = 0

    def cost(self, step: _Step) -> int:
        new = (fetch.target for fetch in step.fetches if fetch.target not in self.fetches)
        return step.leaving + sum(map(nbytes, new))

    def has_room(self, step: _Step, stage_bytes: int) -> bool:
        if not (size := self.cost(step)):
            return True
        # A bias or a scale joins its matrix, however fine the grain.
        return self.moved_bytes + size <= max(stage_bytes, max(size, self.largest_move) * 17 // 16)

    def append(self, step: _Step) -> None:
        size = self.cost(step)
        self.steps.append(step)
        self.fetches.update((fetch.target, fetch) for fetch in step.fetches)
        self.moved_bytes += size
        self.largest_move = max(self.largest_move, size)


class _Cutter:
    def __init__(self, offloaded: frozenset[Var], stored: set[Var], grain: Grain) -> None:
        self.offloaded = offloaded
        self.drafts = [_Draft()]
        self.stores: dict[Var, list[Store]] = {}
        self._stored = stored
        self._grain = grain
        self._maker: dict[Var, _Draft] = {}
        self._delivered: set[Var] = set()

    def add(self, node: Node) -> None:
        away = [var for var in node.reads if var in self.offloaded]
        if away and is_control_flow(node) and self._too_large_to_hoist(node):
            self._descend(node)
        elif away and away[0] is node.inputs[0] and (read := as_row_read(node)):
            if len(away) > 1:  # the row numbers are offloaded too, and must come first
                numbers = map(self._on_device, node.inputs[1:])
                self.add(dataclasses.replace(node, inputs=(node.inputs[0], *numbers)))
                return
            if self._maker.get(read.start) is self.drafts[-1]:  # type: ignore[arg-type]
                self._open([])
            fetch = Fetch(away[0], read.rows if read.rest else Var(read.rows.aval), read.start)
            # A fetched array is only lent to its stage, so rows that are the result get copied.
            self._append(read.rest or [_copy(fetch.target, read.rows)], [fetch])
        else:
            self._append([node], [Fetch(var, var) for var in away])

    def deliver(self, atom: Atom, tier: Tier) -> Atom:
        """What stands for the output `atom`, in `tier` and in a buffer that no other output has."""
        if isinstance(atom, Var) and atom not in self._delivered and atom not in self.offloaded:
            ready = tier == "device" or atom in self._maker
        else:
            ready = False
        var = atom if ready and isinstance(atom, Var) else self._copied(atom, tier != "device")
        if tier == "device":
            self._delivered.add(var)
            return var
        store = Store(var, Var(var.aval), tier)
        self.stores.setdefault(var, []).append(store)
        return store.target

    def _append(self, nodes: list[Node], fetches: list[Fetch]) -> None:
        leaving = sum(nbytes(v) for node in nodes for v in node.outputs if v in self._stored)
        step = _Step(nodes, fetches, leaving)
        if not self.drafts[-1].has_room(step, self._grain.stage_bytes):
            # Layers that share a jitted function share its equations. Ending a stage where the one
            # before ended in its layer makes stages repeat, and so share executables.
            steps = [*self.drafts.pop().steps, step]
            again = (i for i, s in enumerate(steps) if s.nodes[0].eqn is steps[0].nodes[0].eqn)
            end = max(again) or len(steps) - 1
            self._open(steps[:end])
            self._open(steps[end:-1])
            if not self.drafts[-1].has_room(step, self._grain.stage_bytes):
                self._open([])
        self._extend([step])

    def _open(self, steps: list[_Step], bodies: tuple[Schedule, ...] = ()) -> None:
        self.drafts.append(_Draft(bodies=bodies))
        self._extend(steps)

    def _extend(self, steps: list[_Step]) -> None:
        draft = self.drafts[-1]
        for step in steps:
            draft.append(step)
            for node in step.nodes:
                self._maker.update(dict.fromkeys(node.outputs, draft))

    def _copied(self, atom: Atom, stored: bool = False) -> Var:
        copy = Var(atom.aval)
        if stored:
            self._stored.add(copy)
        self.add(_copy(atom, copy))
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
        fixed_atoms, carried, stacked_atoms = split_operands(node, inputs)
        bodies = []
        for body, atoms in zip(node.bodies, fixed_atoms, strict=True):
            pairs = zip(body.inputs, (*atoms, *carried, *stacked_atoms), strict=True)
            away = [var for var, a in pairs if isinstance(a, Var) and a in self.offloaded]
            bodies.append(cut(delay_preparation(body), away, self._grain))
        self._open([_Step([dataclasses.replace(node, inputs=tuple(inputs))], [])], tuple(bodies))
        self._open([])


def _copy(source: Atom, target: Var) -> Node:
    return Node(_copy_equation(source.aval), (source,), (target,))


@functools.lru_cache(256)
def _copy_equation(aval: Any) -> Any:
    (node,), _ = splice(jax.lax.copy_p.bind, Var(aval))
    return node.eqn


def _link(cutter: _Cutter, outputs: list[Var]) -> tuple[Stage, ...]:
    """Works out, from the end, what each stage takes, hands on, and is the last to need."""
    needed, stages = set(outputs), []
    for draft in reversed([draft for draft in cutter.drafts if draft.steps]):
        nodes = tuple(node for step in draft.steps for node in step.nodes)
        made = dict.fromkeys(var for node in nodes for var in node.outputs)
        read = dict.fromkeys(var for node in nodes for var in node.reads)
        operands = [var for var in read if var not in made and var not in draft.fetches]
        if cutter.offloaded and any(isinstance(v.aval, jax.ref.AbstractRef) for v in operands):
            raise TypeError("a jax.Ref cannot be used across stages: pass and return its value")
        stores = tuple(store for var in made for store in cutter.stores.get(var, ()))
        results = [var for var in made if var in needed or var in cutter.stores or draft.bodies]
        numbers = variables(fetch.start for fetch in draft.fetches.values())
        used = dict.fromkeys((*operands, *numbers, *results))
        dead = tuple(var for var in used if var not in needed and var not in cutter.offloaded)
        graph = Graph((*operands, *draft.fetches), nodes, tuple(results))
        fetches = tuple(draft.fetches.values())
        stages.append(Stage(graph, fetches, stores, dead, draft.bodies))
        needed.update(used)
    return tuple(reversed(stages))
