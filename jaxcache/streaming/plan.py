"""A schedule with the bytes that it takes."""

import dataclasses
import functools

from jax.extend.core import Var

from jaxcache.memory.sizes import format_size
from jaxcache.streaming import costs, explanation
from jaxcache.streaming.schedule import Schedule, Stage


class BudgetError(ValueError):
    """The error for a call that exceeds its device `budget`. `minimum` is the least it needs."""

    def __init__(self, budget: int, minimum: int, advice: str = "") -> None:
        super().__init__(budget, minimum, advice)
        self.budget, self.minimum, self.advice = budget, minimum, advice

    def __str__(self) -> str:
        need = f"this needs {format_size(self.minimum)} of device memory"
        return f"{need}, and the budget is {format_size(self.budget)}{self.advice}"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a call will run, and the bytes that it takes on each device and its host.

    It prints as a table, and a notebook shows it as a timeline. `host_bytes` and `disk_bytes` count
    the arguments that lie there, and at their peak the values that wait there.
    """

    resident_bytes: int  # arguments that stay on the device
    window: costs.Window  # room for fetched arrays
    profile: tuple[int, ...]  # for each stage: temporaries, outputs and closed-over arrays
    host_bytes: int
    disk_bytes: int
    schedule: Schedule
    evicts: bool  # whether any value that the function makes leaves the device to wait
    disk_sources: frozenset[Var]

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The parts that run in turn, each with its own fetches."""
        return self.schedule.stages

    @functools.cached_property
    def in_flight(self) -> list[int]:
        """For each stage, the room that fetched arrays take while it runs."""
        return self.window.profile(self.schedule)

    @functools.cached_property
    def peak_stage(self) -> int:
        totals = list(map(sum, zip(self.profile, self.in_flight, strict=True)))
        return totals.index(max(totals))

    @property
    def working_bytes(self) -> int:
        return self.profile[self.peak_stage]

    @property
    def device_bytes(self) -> int:
        """At the peak."""
        return self.resident_bytes + self.in_flight[self.peak_stage] + self.working_bytes

    @functools.cached_property
    def moved_bytes(self) -> int:
        """To and from the device, per call."""
        stored = sum(stage.stored_bytes for stage in self.stages)
        return costs.fetched_bytes(self.schedule).total() + stored

    @property
    def transfer_seconds(self) -> float:
        """A rough estimate for an H100 and a fast SSD, as is `compute_seconds`."""
        return explanation.transfer_seconds(self)

    @property
    def compute_seconds(self) -> float:
        return explanation.compute_seconds(self)

    @functools.cached_property
    def least_bytes(self) -> int:
        """`device_bytes` if nothing is fetched ahead."""
        return self._with_window(costs.window_bytes(self.schedule, span=1)).device_bytes

    def narrowed(self, budget: int) -> "Plan":
        """This plan, fetching ahead only where that keeps it within `budget`."""
        room = budget - self.resident_bytes
        limits = (
            room - a for a, b in zip(self.profile, self.in_flight, strict=True) if a + b > room
        )
        return self._with_window(min(limits, default=self.window.nbytes))

    def _with_window(self, nbytes: int) -> "Plan":
        return dataclasses.replace(self, window=self.window._replace(nbytes=nbytes))

    def __repr__(self) -> str:
        return explanation.table(self)

    def _repr_html_(self) -> str:
        return explanation.timeline(self)
