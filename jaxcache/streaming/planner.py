"""Choosing a schedule that keeps a call within its budget. Nothing here touches an array.

If fetching the arguments in turn is enough, the function runs as it was written. Otherwise it is
rewritten so that its own values can leave the device too: see `Job.rewritten` and `Evictions`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from jax.extend.core import Var

from jaxcache.graph.graph import Graph, nbytes, variables
from jaxcache.graph.slicing import Assembly
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.sizes import format_size
from jaxcache.memory.stored import Tier
from jaxcache.streaming import costs
from jaxcache.streaming.cutting import Grain, Output, Rewriting, cut, with_atoms
from jaxcache.streaming.job import Job, overwriting
from jaxcache.streaming.plan import BudgetError, Plan

FINEST = Grain(0, 0)

# Arrays in flight take room from resident ones, so stages are small beside the budget. Past
# _STAGE_LIMIT a larger stage saves no overhead worth having, and delays the first computation.
_STAGES_PER_BUDGET = 32
_STAGE_LIMIT = 256 << 20


@without_collecting()
def make_plan(job: Job, tiers: Sequence[Tier], budget: int) -> Plan:
    """The coarsest plan that fits while fetching every stage ahead; failing that, the finest."""
    as_written = functools.cache(functools.partial(plan_at, job, tiers))
    plain = as_written(FINEST)
    if plain.least_bytes <= budget:
        _, plan = coarsest(as_written, grains(budget) if plain.moved_bytes else (), budget)
        return plan.narrowed(budget)
    choices = rewritten_grains(job, budget) if plain.resident_bytes < budget else ()
    grain, bare = coarsest(functools.partial(plan_rewritten, job, tiers), choices, budget)
    if bare.least_bytes > budget:
        raise refusal(job, budget, min(plain.least_bytes, bare.least_bytes), plain.resident_bytes)
    return with_most_room(job, tiers, grain, bare, budget).narrowed(budget)


def coarsest(
    plan_for: Callable[[Grain], Plan], choices: Iterable[Grain], limit: int
) -> tuple[Grain, Plan]:
    """The first of `choices` whose plan is within `limit`, or else the finest grain."""
    for grain in choices:
        if (plan := plan_for(grain)).device_bytes <= limit:
            return grain, plan
    return FINEST, plan_for(FINEST)


def refusal(job: Job, budget: int, minimum: int, resident_bytes: int) -> BudgetError:
    results = enumerate(job.graph.outputs)
    made = sum(nbytes(x) for i, x in results if i not in job.replaces and i not in job.destinations)
    if 2 * resident_bytes > minimum or resident_bytes > budget:
        taken = f"the arguments on the device take {format_size(resident_bytes)} of it"
        return BudgetError(
            budget, minimum, f": {taken}, so spread them over the tiers with `place` first"
        )
    if 2 * made > minimum:
        taken = f"the results take {format_size(made)} of it"
        return BudgetError(budget, minimum, f": {taken}. If they are new state, donate the old")
    return BudgetError(budget, minimum)


def grains(budget: int) -> list[Grain]:
    """The grains worth trying before the finest, best first."""
    stage_bytes = min(budget // _STAGES_PER_BUDGET, _STAGE_LIMIT)
    return [Grain(stage_bytes, budget // 2), Grain(stage_bytes // 4, stage_bytes // 4)]


def rewritten_grains(job: Job, budget: int) -> list[Grain]:
    """As `grains`. A stage moves several blocks each way, so a block is smaller than a stage.

    They are powers of two, so that budgets which are close share the work of rewriting.
    """
    size = max(min(budget // 64, job.state_bytes // 128, _STAGE_LIMIT // 4), 4)
    size = 1 << size.bit_length() - 1
    return [Grain(size, size), Grain(size // 4, size // 4)]


def plan_at(job: Job, tiers: Sequence[Tier], grain: Grain) -> Plan:
    """The plan that cuts the function as it is at `grain`, and fetches every stage ahead."""
    outputs = _outputs(job, tiers, [None] * len(job.graph.outputs))
    return _plan(job, tiers, grain, job.graph, outputs, None)


def plan_rewritten(job: Job, tiers: Sequence[Tier], grain: Grain, room: int = 0) -> Plan:
    """As `plan_at`, with `room` on the device for the values that wait for their next use."""
    evictions, assemblies = job.rewritten(max(grain.stage_bytes, job.finest_block))
    outputs = _outputs(job, tiers, assemblies)
    kept = (own for out, own in with_atoms(outputs, evictions.graph) if not out.is_stored)
    staying = set(variables(itertools.chain(*kept)))
    evicted = evictions.apply(evictions.choose(room, staying), _offloaded(job, tiers))

    # Without a budget for the host, values wait no further away than the arguments do. On a CPU
    # the host is the same memory as the device.
    if job.host_bytes is None or (job.platform == "cpu" and "disk" in tiers):
        free = 0 if "disk" in tiers else float("inf")
    else:
        free = job.host_bytes - sum(n for n, t in zip(job.sizes, tiers, strict=True) if t == "host")
    spills: dict[Var, tuple[Var, Tier]] = {}
    for away, source in evicted.spills.items():
        spills[away] = source, "host" if nbytes(source) <= free else "disk"
        free -= nbytes(source) * (spills[away][1] == "host")
    return _plan(job, tiers, grain, evicted.graph, outputs, Rewriting(spills, evicted.repeats))


def with_most_room(job: Job, tiers: Sequence[Tier], grain: Grain, bare: Plan, budget: int) -> Plan:
    """`bare`, which evicts all it can, with as much left on the device as the budget allows."""
    best, fitting, failing = bare, 0, None
    room = budget - bare.device_bytes
    # The peak and the longest waits need not coincide, so the right room takes a few tries.
    for _ in range(4):
        if room - fitting < budget // 64:
            break
        plan = plan_rewritten(job, tiers, grain, room)
        if (spare := budget - plan.device_bytes) < 0:
            failing, room = room, max(room + 2 * spare, (fitting + room) // 2)
            continue
        gained_little = best is not bare and plan.moved_bytes > 0.98 * best.moved_bytes
        best = min(plan, best, key=lambda plan: plan.moved_bytes) if plan.evicts else plan
        if spare < budget // 16 or gained_little or not plan.evicts:
            break
        fitting, room = room, room + spare if failing is None else (room + failing) // 2
    return best


def _offloaded(job: Job, tiers: Sequence[Tier]) -> list[Var]:
    return [var for var, tier in zip(job.graph.inputs, tiers, strict=True) if tier != "device"]


def _outputs(
    job: Job, tiers: Sequence[Tier], assemblies: Sequence[Assembly | None]
) -> list[Output]:
    outputs, returned = [], set(variables(job.graph.outputs))
    for position, assembly in enumerate(assemblies):
        i = job.replaces.get(position)
        if position in job.destinations or i is None:
            outputs.append(Output(job.destinations.get(position, "device"), assembly))
        elif job.is_kept(position):
            outputs.append(Output(None))
        else:
            old = job.graph.inputs[i]  # which another output may still need as it is
            into = old if i in job.donated and old not in returned else None
            outputs.append(Output(tiers[i], assembly, into))
    return outputs


def _plan(
    job: Job,
    tiers: Sequence[Tier],
    grain: Grain,
    graph: Graph,
    outputs: list[Output],
    rewriting: Rewriting | None,
) -> Plan:
    spill_tiers = [tier for _, tier in rewriting.spills.values()] if rewriting else []
    is_staged = "disk" in (*tiers, *spill_tiers) or job.is_staged
    if is_staged:  # where threads may still be reading an offloaded array's old rows
        outputs = [out if out.tier == "device" else out._replace(into=None) for out in outputs]
    schedule = cut(graph, _offloaded(job, tiers), grain, outputs, rewriting)

    totals = {"device": 0, "host": 0, "disk": 0}
    for size, tier in zip(job.sizes, tiers, strict=True):
        totals[tier] += size
    pairs = [
        (new, out.into) for out, new in zip(outputs, schedule.outputs, strict=True) if out.into
    ]
    reused = {new for new, _ in pairs if isinstance(new, Var)}
    writable = {graph.inputs[i] for i in job.donated if tiers[i] == "device"}
    free = overwriting(
        graph, [(new, old) for new, old in pairs if new in reused and old in writable]
    )
    span = 2 if is_staged else 3  # the stage-by-stage runner lays out its own buffer
    return Plan(
        resident_bytes=totals["device"],
        window=costs.Window(costs.window_bytes(schedule, span), span),
        profile=costs.working_profile(schedule, writable, free),
        host_bytes=totals["host"] + costs.stored_peak(schedule, "host", reused),
        disk_bytes=totals["disk"] + costs.stored_peak(schedule, "disk", reused),
        schedule=schedule,
        evicts=bool(rewriting and (rewriting.spills or rewriting.repeats)),
        disk_sources=frozenset(v for v, t in zip(graph.inputs, tiers, strict=True) if t == "disk"),
    )
