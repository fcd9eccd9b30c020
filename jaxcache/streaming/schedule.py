"""What a schedule is: stages, and the arrays that each one fetches and stores."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxcache.graph.graph import Atom, Graph, nbytes, variables
from jaxcache.memory.sizes import format_size
from jaxcache.memory.stored import Tier


class Fetch(NamedTuple):
    """Brings `source` to the device as `target`: whole, or the rows at `start` (see `RowRead`)."""

    source: Var
    target: Var
    start: int | Var | None = None


class Store(NamedTuple):
    """Puts `source` in `tier` as `target` or, given a `start`, as those rows of `target`.

    If such a target is an input, it is written in place. If `start` is a variable, the two are the
    blocks and corners of a `Patch`.
    """

    source: Var
    target: Var
    tier: Tier
    start: int | Var | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """Work that runs once its fetches have arrived.

    `graph` takes `operands`, then the fetched arrays. A stage with `bodies` is instead one loop or
    branch that hands its offloaded operands on, unfetched, to the schedules of its bodies. `stores`
    are of its own results, or of the stage before's, which then leave while it computes.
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
    def stored_bytes(self) -> int:
        return sum(nbytes(store.source) for store in self.stores if store.tier != "device")

    @functools.cached_property
    def row_numbers(self) -> frozenset[Var]:
        """The values that say which rows to fetch."""
        return frozenset(variables(fetch.start for fetch in self.fetches))

    def __repr__(self) -> str:
        if self.bodies:
            return f"Stage({self.graph.nodes[0].op} over {[list(b.stages) for b in self.bodies]})"
        stored = f", stores {format_size(self.stored_bytes)}" * bool(self.stored_bytes)
        fetched = format_size(self.fetched_bytes)
        return f"Stage({len(self.graph.nodes)} operations, fetches {fetched}{stored})"


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """A graph as stages in running order."""

    inputs: tuple[Var, ...]
    offloaded: frozenset[Var]  # inputs, and values that wait off the device
    constants: Mapping[Var, Any]
    stages: tuple[Stage, ...]
    outputs: tuple[Atom, ...]
    is_strict: bool = False  # whether the order of the work matters, and not only of the fetches
