"""What a schedule takes: device memory, and bytes moved."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxcache.graph.control import body_operands, split_operands
from jaxcache.graph.graph import nbytes, variables
from jaxcache.graph.liveness import device_bytes, peak_bytes
from jaxcache.memory.stored import Tier
from jaxcache.streaming.schedule import Schedule, Stage


class Window(NamedTuple):
    """The room for fetched arrays.

    Only two stages are ever in flight, but it takes a `span` of three to be sure that they fit
    where XLA lays the buffers out: it places the largest first, not each beside the one before.
    """

    nbytes: int
    span: int

    def overlaps(self, stages: Sequence[Stage]) -> list[bool]:
        """For each stage, whether the next one is fetched while it runs."""
        overlaps, chain = [], list[int]()
        for stage, following in itertools.pairwise(stages):
            chain = [*chain, stage.fetched_bytes][1 - self.span :]
            fits = sum(chain) + following.fetched_bytes <= self.nbytes
            overlaps.append(fits and _can_overlap(stage, following))
            chain = chain if overlaps[-1] else []
        return [*overlaps, False] if stages else []

    def profile(self, schedule: Schedule) -> list[int]:
        """For each stage, the room that fetched arrays take while it runs."""
        stages = schedule.stages
        if not schedule.is_strict or self.span < 3 or not stages:
            return [self.nbytes] * max(len(stages), 1)
        # The stages of a training step differ too much for one figure to serve them all.
        sizes = [0, *(stage.fetched_bytes for stage in stages), 0]
        return [
            self.nbytes if stage.bodies else min(sum(sizes[k : k + 3]), self.nbytes)
            for k, stage in enumerate(stages)
        ]

    def wraps(self, stages: Sequence[Stage]) -> bool:
        """Whether the first stage of another run can be fetched during the last of this one."""
        return (
            _can_wrap(stages) and stages[-1].fetched_bytes + stages[0].fetched_bytes <= self.nbytes
        )

    def rolls(self, stage: Stage) -> bool:
        """Whether `stage` is a scan that fetches each step's first stage during the step before."""
        needed = _rolling_bytes(stage)
        return needed is not None and needed <= self.nbytes


def window_bytes(schedule: Schedule, span: int) -> int:
    """The room to fetch every stage ahead. For a `span` of 1, to fetch each just in time."""
    sizes, chain = [0], list[int]()
    for before, stage in itertools.pairwise((None, *schedule.stages)):
        assert stage is not None
        chain = chain if before and _can_overlap(before, stage) else []
        chain = [*chain, stage.fetched_bytes][-span:]
        sizes += [sum(chain), *(window_bytes(body, span) for body in stage.bodies)]
        if span > 1:
            sizes.append(_rolling_bytes(stage) or 0)
    return max(sizes)


def _can_overlap(stage: Stage, following: Stage) -> bool:
    if stage.bodies or not following.fetches:
        return False
    spilled = {store.target for store in stage.stores if store.start is None}
    if spilled and any(fetch.source in spilled for fetch in following.fetches):
        return False
    return following.row_numbers.isdisjoint(variables(stage.graph.outputs))


def _can_wrap(stages: Sequence[Stage]) -> bool:
    return bool(stages) and not stages[0].row_numbers and _can_overlap(stages[-1], stages[0])


def _rolling_bytes(stage: Stage) -> int | None:
    if not stage.bodies or stage.graph.nodes[0].op != "scan":
        return None
    stages = stage.bodies[0].stages
    if not _can_wrap(stages):
        return None
    # The first stage's arrays are carried by the loop, so their buffers are never free.
    return stages[0].fetched_bytes + window_bytes(stage.bodies[0], 2)


def working_profile(
    schedule: Schedule, writable: Collection[Var], free: Collection[Var]
) -> tuple[int, ...]:
    """For each stage, the most that the values made so far take at once. See `peak_bytes`."""
    alive = dict.fromkeys(schedule.inputs, 0)
    held, profile = sum(map(nbytes, schedule.constants)), []
    for stage in schedule.stages:
        made = {v: 0 if v in free else device_bytes(v) for v in variables(stage.graph.outputs)}
        if stage.bodies:
            own = sum(made.values()) + max(_body_bytes(stage, body) for body in stage.bodies)
        else:
            spent = [var for var in stage.dead if alive.get(var) or var in writable]
            own = peak_bytes(stage.graph, writable=spent, free=free)
        for store in stage.stores:
            if store.tier == "device" and store.target not in alive:
                alive[store.target] = nbytes(store.target)
                held += alive[store.target]
        profile.append(held + own)
        alive.update(made)
        held += sum(made.values()) - sum(alive.pop(var, 0) for var in stage.dead)
    return tuple(profile or [held])


def stored_peak(schedule: Schedule, tier: Tier, reused: Collection[Var]) -> int:
    """The most that the values stored in `tier` take. `reused` ones overwrite an argument."""
    alive: dict[Var, int] = {}
    held = peak = 0
    for stage in schedule.stages:
        for _, target, to, _ in stage.stores:
            if to == tier and target not in alive and target not in reused:
                alive[target] = nbytes(target)
                held += alive[target]
        peak = max(peak, held)
        held -= sum(alive.pop(var, 0) for var in stage.dead)
    return peak


def _body_bytes(stage: Stage, body: Schedule) -> int:
    node = stage.graph.nodes[0]
    if node.op == "cond":
        return max(working_profile(body, (), variables(body.outputs)))
    rows = split_operands(node, body.inputs).stacked if node.op == "scan" else []
    on_device = sum(nbytes(var) for var in rows if var not in body.offloaded)
    return on_device + max(working_profile(body, (), ()))


def fetched_bytes(schedule: Schedule) -> Counter[Var]:
    """The bytes fetched from each offloaded input in one run.

    A `while` counts as one round, and a `cond` as its most costly branch for each input.
    """
    totals: Counter[Var] = Counter()
    for stage in schedule.stages:
        for fetch in stage.fetches:
            totals[fetch.source] += nbytes(fetch.target)
        if not stage.bodies:
            continue
        node = stage.graph.nodes[0]
        rounds = node.params.get("length", 1)
        inside: Counter[Var] = Counter()
        for body, outer in zip(stage.bodies, body_operands(node, node.inputs), strict=True):
            own: Counter[Var] = Counter()
            for var, size in fetched_bytes(body).items():
                own[variables([outer[var]])[0]] += size * rounds
            inside = inside | own if node.op == "cond" else inside + own
        totals += inside
    return totals
