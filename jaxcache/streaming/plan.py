"""Choosing a schedule that keeps a call within its budget. Nothing here touches an array."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Var

from jaxcache.graph.graph import Graph, nbytes, variables
from jaxcache.memory.sizes import format_size, size_table
from jaxcache.memory.stored import Tier
from jaxcache.streaming import costs
from jaxcache.streaming.schedule import Grain, Schedule, Stage, cut

FINEST = Grain(0, 0)

# Arrays in flight take room from resident ones, so stages are small beside the budget. Past
# _STAGE_LIMIT a larger stage saves no overhead worth having, and delays the first computation.
_STAGES_PER_BUDGET = 32
_STAGE_LIMIT = 256 << 20


class BudgetError(ValueError):
    """A call cannot be run in the device memory given. `minimum` is the least that will do."""

    def __init__(self, budget: int, minimum: int, advice: str = "") -> None:
        super().__init__(budget, minimum, advice)
        self.budget, self.minimum, self.advice = budget, minimum, advice

    def __str__(self) -> str:
        need = f"this needs {format_size(self.minimum)} of device memory"
        return f"{need}, and the budget is {format_size(self.budget)}{self.advice}"


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A traced call, wherever its arguments lie. Inputs and outputs are known by position."""

    graph: Graph
    sizes: tuple[int, ...]  # bytes per device of each input; 0 for a repeat of an earlier array
    donated: frozenset[int]
    replaces: Mapping[int, int]  # the input whose tier an output lands in
    host_outputs: frozenset[int]  # those that `out_shardings` sends to the host

    @functools.cached_property
    def overwrites(self) -> dict[Var, int]:
        """The results that can be written over the donated input that they replace."""
        made, last_read = {}, {}
        for step, node in enumerate(self.graph.nodes):
            made.update(dict.fromkeys(node.outputs, step))
            last_read.update(dict.fromkeys(node.reads, step))
        return {
            var: i
            for output, i in self.replaces.items()
            for var in variables([self.graph.outputs[output]])
            if i in self.donated and made.get(var, -1) >= last_read.get(self.graph.inputs[i], 0)
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a call will run, and the bytes that it takes. It prints as a table."""

    resident_bytes: int  # arguments that stay on the device
    window: costs.Window  # room for fetched arrays
    working_bytes: int  # temporaries, outputs and closed-over arrays
    host_bytes: int
    disk_bytes: int
    moved_bytes: int  # to and from the device, per call
    schedule: Schedule

    @property
    def device_bytes(self) -> int:
        return self.resident_bytes + self.window.nbytes + self.working_bytes

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.schedule.stages

    def __repr__(self) -> str:
        rows = {
            "device": self.device_bytes,
            "  resident": self.resident_bytes,
            "  in flight": self.window.nbytes,
            "  working": self.working_bytes,
            "host": self.host_bytes,
            "disk": self.disk_bytes,
            "moved per call": self.moved_bytes,
        }
        count = len(self.stages)
        return f"{size_table(rows)} in {count} stage{'s' * (count != 1)}"


def make_plan(job: Job, tiers: Sequence[Tier], budget: int) -> Plan:
    """The coarsest plan that fits while fetching every stage ahead; failing that, the finest."""
    finest = plan_at(job, tiers, FINEST)
    minimum = least_bytes(finest)
    if minimum > budget:
        advice = (
            f": the arguments on the device take {format_size(finest.resident_bytes)} of it, "
            "so spread them over the tiers with `place` first"
        )
        raise BudgetError(budget, minimum, advice if 2 * finest.resident_bytes > minimum else "")
    if finest.moved_bytes:
        for grain in grains(budget):
            if (plan := plan_at(job, tiers, grain)).device_bytes <= budget:
                return plan
    excess = max(finest.device_bytes - budget, 0)
    window = finest.window._replace(nbytes=finest.window.nbytes - excess)
    return dataclasses.replace(finest, window=window)


def grains(budget: int) -> Iterator[Grain]:
    """The grains worth trying before the finest, best first."""
    stage_bytes = min(budget // _STAGES_PER_BUDGET, _STAGE_LIMIT)
    yield Grain(stage_bytes, budget // 2)
    yield Grain(stage_bytes // 4, stage_bytes // 4)


def least_bytes(plan: Plan) -> int:
    """The device bytes of `plan` if it fetches nothing ahead."""
    return plan.resident_bytes + plan.working_bytes + costs.window_bytes(plan.schedule, span=1)


def plan_at(job: Job, tiers: Sequence[Tier], grain: Grain) -> Plan:
    """The plan that cuts at `grain` and fetches every stage ahead, whatever that takes."""
    graph = job.graph
    destinations: dict[int, Tier | None] = {
        output: None if graph.outputs[output] is graph.inputs[i] else tiers[i]
        for output, i in job.replaces.items()
    }
    destinations.update(dict.fromkeys(job.host_outputs, "host"))
    offloaded = [var for var, tier in zip(graph.inputs, tiers, strict=True) if tier != "device"]
    schedule = cut(graph, offloaded, grain, destinations)

    totals = {"device": 0, "host": 0, "disk": 0}
    for size, tier in zip(job.sizes, tiers, strict=True):
        totals[tier] += size
    writable = {graph.inputs[i] for i in job.donated if tiers[i] == "device"}
    free = {var for var, i in job.overwrites.items() if tiers[i] == "device"}
    stored = sum(nbytes(store.source) for stage in schedule.stages for store in stage.stores)
    span = 2 if "disk" in tiers else 3  # the stage-by-stage runner lays out its own buffer
    return Plan(
        resident_bytes=totals["device"],
        window=costs.Window(costs.window_bytes(schedule, span), span),
        working_bytes=costs.working_bytes(schedule, writable, free),
        host_bytes=totals["host"],
        disk_bytes=totals["disk"],
        moved_bytes=costs.fetched_bytes(schedule).total() + stored,
        schedule=schedule,
    )
