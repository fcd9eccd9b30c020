"""Choosing a tier for each argument."""

import bisect
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxcache.graph.graph import nbytes
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.stored import Tier
from jaxcache.streaming import costs
from jaxcache.streaming.cutting import Grain
from jaxcache.streaming.job import Job
from jaxcache.streaming.plan import Plan
from jaxcache.streaming.planner import (
    FINEST,
    coarsest,
    grains,
    plan_at,
    plan_rewritten,
    refusal,
    rewritten_grains,
    with_most_room,
)

# Below this, the cost of a transfer is its latency, so such arrays are the first to stay.
_SMALL_BYTES = 64 << 10
# Left free for what the planner cannot see, such as cuBLAS's workspace.
_HEADROOM_BYTES = 128 << 20
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Option(NamedTuple):
    """A way to run."""

    away: list[int]  # the inputs that leave the device, in the order of their claim on the host
    plan: Plan

    def cost(self) -> int:
        """The function as it was written is simpler to compile, so it wins a close call."""
        return self.plan.moved_bytes * (9 if self.plan.schedule.is_strict else 8)


@dataclasses.dataclass(eq=False)
class Placer:
    """Spreads the inputs of a job over the tiers."""

    job: Job
    device_budget: int
    host_budget: int
    movable: Collection[int]  # the inputs that may leave the device
    leaders: Sequence[int]  # for each input, the first that is the same array
    owners: Sequence[int]  # for each input, the number of its argument

    def __post_init__(self) -> None:
        self._plan_once = functools.cache(functools.partial(plan_at, self.job))

    @without_collecting()
    def choose_tiers(self, reserve: int = 0) -> list[Tier]:
        """Each input's tier, with as much on the device as fits, if possible beside a `reserve`."""
        try:
            return self._choose(reserve)
        finally:  # before the collector is back, and would search them all
            self._plan_once.cache_clear()

    def _choose(self, reserve: int) -> list[Tier]:
        budget, whole = self.device_budget, self._plain((), FINEST).device_bytes
        if whole <= budget - reserve:
            return self._tiers_without(())
        target = budget - reserve - min(budget // 64, _HEADROOM_BYTES)
        emptied = self._plain(self.movable, FINEST)
        options = [self._as_written(target)] if emptied.least_bytes <= budget else []
        if not options or emptied.working_bytes * 8 > budget:
            options += self._rewritten(target)
        if options:
            return self._tiers_without(min(options, key=_Option.cost).away)
        if whole <= budget:
            return self._tiers_without(())
        finest = self._bare(self.movable, FINEST)
        raise refusal(self.job, budget, min(whole, emptied.least_bytes, finest.least_bytes), 0)

    def _tiers_without(self, away: Iterable[int]) -> list[Tier]:
        chosen: dict[int, Tier] = {}
        room, sizes = self.host_budget, self.job.sizes
        for i in away:
            chosen[i] = "host" if sizes[i] <= room else "disk"
            room -= sizes[i] * (chosen[i] == "host")
        return [chosen.get(leader, "device") for leader in self.leaders]

    def _plain(self, away: Iterable[int], grain: Grain) -> Plan:
        return self._plan_once(tuple(self._tiers_without(away)), grain)

    def _bare(self, away: Iterable[int], grain: Grain) -> Plan:
        """The rewritten plan that evicts all it can."""
        return plan_rewritten(self.job, self._tiers_without(away), grain)

    def _as_written(self, target: int) -> _Option:
        away, sizes = self._ranked(self._plain(self.movable, FINEST)), self.job.sizes
        choices = grains(self.device_budget)
        grain, _ = coarsest(functools.partial(self._plain, away), choices, target)

        def spare_bytes(rest: list[int]) -> int:
            return target - self._plain(rest, grain).device_bytes

        def fits(rest: list[int]) -> bool:
            return spare_bytes(rest) >= 0 and self._plain(rest, FINEST).least_bytes <= target

        # Keep the longest run of the most worthy that fits, then fill the gap with smaller ones.
        totals = list(itertools.accumulate(sizes[i] for i in away[:-1]))
        likely = bisect.bisect(totals, spare_bytes(away))
        kept = bisect.bisect(
            range(1, len(away)),
            False,
            lo=likely if spare_bytes(away[likely:]) >= 0 else 0,
            hi=bisect.bisect(totals, target),
            key=lambda n: spare_bytes(away[n:]) < 0,
        )
        unfilled = _left_over(away[kept:], sizes, spare_bytes(away[kept:]))
        rest = next((rest for rest in (unfilled, away[kept:]) if fits(rest)), away)
        return _Option(rest, self._plain(rest, grain))

    def _rewritten(self, target: int) -> list[_Option]:
        """Nothing, if no rewritten plan fits."""
        job, budget = self.job, self.device_budget
        choices = rewritten_grains(job, budget)
        grain, emptied = coarsest(functools.partial(self._bare, self.movable), choices, target)
        if grain is FINEST:
            fits = emptied.least_bytes <= budget
            return [_Option(self._ranked(emptied), emptied)] if fits else []
        if sum(job.sizes) < target and (resident := self._bare((), grain)).device_bytes <= target:
            tiers = self._tiers_without(())
            return [_Option([], with_most_room(job, tiers, grain, resident, target))]

        # Values that wait only briefly are not worth moving, so some room is kept for them.
        room = min(budget // 16, target - emptied.device_bytes)
        costs_of = list(job.sizes)
        for output, i in job.replaces.items():  # Undonated, new state lies beside the old.
            costs_of[i] *= 1 if i in job.donated or job.is_kept(output) else 2
        away, spare = self._ranked(emptied), target - emptied.device_bytes - room
        best = _Option(away, emptied)
        # Less is in flight when more is resident, so the first guess may leave room.
        for _ in range(4):
            rest = _left_over(away, costs_of, spare)
            if len(rest) == len(best.away):
                break
            if (slack := target - (found := self._bare(rest, grain)).device_bytes) >= 0:
                best = _Option(rest, found)
                if slack - room < budget // 32:
                    break
            spare += slack - room if slack >= 0 else 2 * slack
        return [best]

    def _ranked(self, emptied: Plan) -> list[int]:
        """The movable inputs, starting with those that gain most from a faster tier."""
        job, leaders, owners = self.job, self.leaders, self.owners
        stage_bytes = grains(self.device_budget)[0].stage_bytes
        fetched = costs.fetched_bytes(emptied.schedule)
        traffic: Counter[int] = Counter()
        argument_bytes: Counter[int] = Counter()
        for i, var in enumerate(job.graph.inputs):
            traffic[leaders[i]] += fetched[var]
            argument_bytes[owners[i]] += job.sizes[i]
        for output, i in job.replaces.items():
            if not job.is_kept(output):
                traffic[leaders[i]] += nbytes(job.graph.inputs[i])

        # Equal arrays are numbered in order of use. Any run of the golden-ratio sequence is spread
        # evenly, so resident and fetched layers alternate, and compute hides behind the transfers.
        first_use = {var: step for step, var in enumerate(fetched)}
        seen: Counter[int] = Counter()
        spread = {}
        for i in sorted(self.movable, key=lambda i: first_use.get(job.graph.inputs[i], 0)):
            spread[i] = seen[job.sizes[i]] * _GOLDEN_RATIO % 1
            seen[job.sizes[i]] += 1

        def rank(i: int) -> tuple[float, ...]:
            size = nbytes(job.graph.inputs[i])
            return (
                size > _SMALL_BYTES or size * 256 > argument_bytes.total(),
                -round(traffic[i] / max(size, 1)),
                # A batch, which the next call replaces, comes before the weights.
                argument_bytes[owners[i]],
                # One larger than a stage widens the window. Of the rest, few and large move best.
                -size if size > stage_bytes else size,
                spread[i],
            )

        return sorted(self.movable, key=rank)


def _left_over(ranked: Iterable[int], sizes: Sequence[int], room: int) -> list[int]:
    """What remains when each in turn takes its size from `room`, if it can."""
    left = []
    for i in ranked:
        if sizes[i] <= room:
            room -= sizes[i]
        else:
            left.append(i)
    return left
