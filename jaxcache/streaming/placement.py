"""Choosing a tier for each argument."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from jaxcache.graph.graph import nbytes
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.stored import Tier
from jaxcache.streaming import costs
from jaxcache.streaming.cutting import Grain
from jaxcache.streaming.job import Job
from jaxcache.streaming.plan import Plan
from jaxcache.streaming.planner import (
    FINEST,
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


@without_collecting()
def choose_tiers(
    job: Job,
    *,
    device_budget: int,
    host_budget: int,
    movable: Collection[int],
    leaders: Sequence[int],
    owners: Sequence[int],
    reserve: int = 0,
) -> list[Tier]:
    """A tier for each input, with as much on the device as fits, if possible beside a `reserve`.

    Only `movable` inputs leave the device. Input `i` is the same array as input `leaders[i]`, and
    belongs to argument number `owners[i]`.
    """
    placer = _Placer(job, device_budget, host_budget, movable, leaders, owners)
    whole = placer.plain((), FINEST).device_bytes
    if whole <= device_budget - reserve:
        return placer.tiers_without(())
    target = device_budget - reserve - min(device_budget // 64, _HEADROOM_BYTES)
    emptied = placer.plain(movable, FINEST)
    options = [placer.as_written(target)] if emptied.least_bytes <= device_budget else []
    if not options or emptied.working_bytes * 8 > device_budget:
        options += placer.rewritten(target)
    if options:
        # The function as it was written is simpler to compile, so it wins a close call.
        away, _ = min(
            options, key=lambda x: x[1].moved_bytes * (9 if x[1].schedule.is_strict else 8)
        )
        return placer.tiers_without(away)
    if whole <= device_budget:
        return placer.tiers_without(())
    finest = plan_rewritten(job, placer.tiers_without(movable), FINEST, 0)
    raise refusal(job, device_budget, min(whole, emptied.least_bytes, finest.least_bytes), 0)


class _Placer:
    """Each way to run gives the inputs to send away, in the order of their claim on the host."""

    def __init__(
        self,
        job: Job,
        device_budget: int,
        host_budget: int,
        movable: Collection[int],
        leaders: Sequence[int],
        owners: Sequence[int],
    ) -> None:
        self._job, self._budget, self._host_budget = job, device_budget, host_budget
        self._movable, self._leaders, self._owners = movable, leaders, owners
        self._plan_once = functools.cache(functools.partial(plan_at, job))

    def tiers_without(self, away: Iterable[int]) -> list[Tier]:
        chosen: dict[int, Tier] = {}
        room, sizes = self._host_budget, self._job.sizes
        for i in away:
            chosen[i] = "host" if sizes[i] <= room else "disk"
            room -= sizes[i] * (chosen[i] == "host")
        return [chosen.get(leader, "device") for leader in self._leaders]

    def plain(self, away: Iterable[int], grain: Grain) -> Plan:
        return self._plan_once(tuple(self.tiers_without(away)), grain)

    def as_written(self, target: int) -> tuple[list[int], Plan]:
        away, sizes = self._ranked(self.plain(self._movable, FINEST)), self._job.sizes
        fitting = (g for g in grains(self._budget) if self.plain(away, g).device_bytes <= target)
        grain = next(fitting, FINEST)

        def spare_bytes(rest: list[int]) -> int:
            return target - self.plain(rest, grain).device_bytes

        def fits(rest: list[int]) -> bool:
            return spare_bytes(rest) >= 0 and self.plain(rest, FINEST).least_bytes <= target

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
        return rest, self.plain(rest, grain)

    def rewritten(self, target: int) -> list[tuple[list[int], Plan]]:
        """Nothing, if no rewritten plan fits."""
        job = self._job

        def plan(away: Iterable[int], grain: Grain) -> Plan:
            return plan_rewritten(job, self.tiers_without(away), grain, 0)

        for grain in rewritten_grains(job, self._budget):
            if (emptied := plan(self._movable, grain)).device_bytes <= target:
                break
        else:
            emptied = plan(self._movable, FINEST)
            return [(self._ranked(emptied), emptied)] if emptied.least_bytes <= self._budget else []
        if sum(job.sizes) < target and (resident := plan((), grain)).device_bytes <= target:
            return [([], with_most_room(job, self.tiers_without(()), grain, resident, target))]

        # Values that wait only briefly are not worth moving, so some room is kept for them.
        room = min(self._budget // 16, target - emptied.device_bytes)
        costs_of = list(job.sizes)
        for output, i in job.replaces.items():  # Undonated, new state lies beside the old.
            costs_of[i] *= 1 if i in job.donated or job.is_kept(output) else 2
        away, spare = self._ranked(emptied), target - emptied.device_bytes - room
        best = away, emptied
        # Less is in flight when more is resident, so the first guess may leave room.
        for _ in range(4):
            rest = _left_over(away, costs_of, spare)
            if len(rest) == len(best[0]):
                break
            if (slack := target - (found := plan(rest, grain)).device_bytes) >= 0:
                best = rest, found
                if slack - room < self._budget // 32:
                    break
            spare += slack - room if slack >= 0 else 2 * slack
        return [best]

    def _ranked(self, emptied: Plan) -> list[int]:
        grain = next(grains(self._budget))
        return _by_worth(self._job, emptied, self._movable, self._leaders, self._owners, grain)


def _left_over(ranked: Iterable[int], sizes: Sequence[int], room: int) -> list[int]:
    """What remains when each in turn takes its size from `room`, if it can."""
    left = []
    for i in ranked:
        if sizes[i] <= room:
            room -= sizes[i]
        else:
            left.append(i)
    return left


def _by_worth(
    job: Job,
    emptied: Plan,
    movable: Collection[int],
    leaders: Sequence[int],
    owners: Sequence[int],
    grain: Grain,
) -> list[int]:
    """The movable inputs, starting with those that gain most from a faster tier."""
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
    for i in sorted(movable, key=lambda i: first_use.get(job.graph.inputs[i], 0)):
        spread[i] = seen[job.sizes[i]] * _GOLDEN_RATIO % 1
        seen[job.sizes[i]] += 1

    def rank(i: int) -> tuple[float, ...]:
        size = nbytes(job.graph.inputs[i])
        return (
            size > _SMALL_BYTES or size * 256 > argument_bytes.total(),
            -round(traffic[i] / max(size, 1)),
            argument_bytes[owners[i]],  # a batch, which the next call replaces, before the weights
            # Arrays larger than a stage widen the window. Of the rest, few and large move best.
            -size if size > grain.stage_bytes else size,
            spread[i],
        )

    return sorted(movable, key=rank)
