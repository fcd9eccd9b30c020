"""Choosing a tier for each argument."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from jaxcache.graph.graph import nbytes
from jaxcache.memory.stored import Tier
from jaxcache.streaming import costs
from jaxcache.streaming.plan import FINEST, BudgetError, Job, Plan, grains, least_bytes, plan_at
from jaxcache.streaming.schedule import Grain

# Below this, the cost of a transfer is its latency, so such arrays are the first to stay.
_SMALL_BYTES = 64 << 10
# Left free for what the planner cannot see, such as cuBLAS's workspace.
_HEADROOM_BYTES = 128 << 20
_GOLDEN_RATIO = (5**0.5 - 1) / 2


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

    def tiers_without(away: Iterable[int]) -> list[Tier]:
        chosen: dict[int, Tier] = {}
        room = host_budget
        for i in away:
            chosen[i] = "host" if job.sizes[i] <= room else "disk"
            room -= job.sizes[i] * (chosen[i] == "host")
        return [chosen.get(leader, "device") for leader in leaders]

    plan_once = functools.cache(functools.partial(plan_at, job))

    def plan_without(away: Iterable[int], grain: Grain) -> Plan:
        return plan_once(tuple(tiers_without(away)), grain)

    whole = plan_without((), FINEST).device_bytes
    if whole <= device_budget - reserve:
        return tiers_without(())
    emptied = plan_without(movable, FINEST)
    if least_bytes(emptied) > device_budget:
        if whole <= device_budget:
            return tiers_without(())
        raise BudgetError(device_budget, min(whole, least_bytes(emptied)))

    away = _by_worth(job, emptied, movable, leaders, owners, next(grains(device_budget)))
    target = device_budget - reserve - min(device_budget // 64, _HEADROOM_BYTES)
    fitting = (g for g in grains(device_budget) if plan_without(away, g).device_bytes <= target)
    grain = next(fitting, FINEST)

    def spare_bytes(rest: list[int]) -> int:
        return target - plan_without(rest, grain).device_bytes

    def fits(rest: list[int]) -> bool:
        return spare_bytes(rest) >= 0 and least_bytes(plan_without(rest, FINEST)) <= target

    # Keep the longest run of the most worthy that fits, then fill the gap with smaller ones.
    totals = list(itertools.accumulate(job.sizes[i] for i in away[:-1]))
    likely = bisect.bisect(totals, spare_bytes(away))
    kept = bisect.bisect(
        range(1, len(away)),
        False,
        lo=likely if spare_bytes(away[likely:]) >= 0 else 0,
        hi=bisect.bisect(totals, target),
        key=lambda n: spare_bytes(away[n:]) < 0,
    )
    gap, unfilled = spare_bytes(away[kept:]), []
    for i in away[kept:]:
        if job.sizes[i] <= gap:
            gap -= job.sizes[i]
        else:
            unfilled.append(i)
    return tiers_without(next((rest for rest in (unfilled, away[kept:]) if fits(rest)), away))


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
        if job.graph.outputs[output] is not job.graph.inputs[i]:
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
