"""Tracing, placing, planning and compiling one function, once for each kind of arguments."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcache.graph.splits import with_splits
from jaxcache.memory.abstract import holds_values, pretend_to_move
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Stored, Tier
from jaxcache.memory.tiers import a_device, shard_bytes
from jaxcache.streaming import budgets, modules, traced_runner
from jaxcache.streaming.arguments import Arguments, as_traced
from jaxcache.streaming.executable import Executable, compile_stages, compile_whole
from jaxcache.streaming.job import Job
from jaxcache.streaming.placement import Placer
from jaxcache.streaming.plan import BudgetError, Plan
from jaxcache.streaming.planner import make_plan
from jaxcache.streaming.read_ahead import ReadAhead
from jaxcache.streaming.roles import Role
from jaxcache.streaming.tracing import Trace, trace_call


@jax.tree_util.register_static
class Settings:
    """Stands for the JAX settings in force, such as x64 or the matmul precision."""


@jax.jit
def probe() -> tuple[Settings, jax.Array]:
    # jit traces this once per combination of settings. The array is a tracer under another jit.
    return Settings(), jnp.zeros((), bool)


def current_settings() -> Settings:
    """What `probe` would give, without compiling it."""
    return jax.eval_shape(probe)[0]


def _platform(arguments: Arguments) -> str | None:
    device = a_device(arguments.replicated)
    if device.platform == "gpu":
        return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    is_abstract = not any(map(holds_values, arguments.leaves))
    return None if is_abstract and device.platform == "cpu" else device.platform


@dataclasses.dataclass(eq=False, repr=False)
class Compiler:
    fn: Callable[..., Any]
    device_memory: int | None
    host_memory: int | None
    donated: Role
    resident: Role
    out_shardings: Any
    options: dict[str, Any]
    directory: Directory
    destination: Tier | None = None  # for all outputs, which are then made stage by stage

    def __post_init__(self) -> None:
        self._reader = ReadAhead()
        self._available_when_placed = 0
        self._has_modules: dict[Any, bool] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._jobs: dict[Hashable, Job] = {}
        self._plans: dict[Hashable, tuple[int, Plan]] = {}
        self._executables: dict[Hashable, tuple[Trace, Executable]] = {}

    def options_for(self, platform: str) -> dict[str, Any]:
        return traced_runner.compiler_options(platform) | self.options

    def ties(self, arguments: Arguments) -> tuple[int, ...] | None:
        if arguments.treedef not in self._has_modules:
            self._has_modules[arguments.treedef] = bool(modules.variables_in(arguments.tree))
        return modules.ties(arguments.tree) if self._has_modules[arguments.treedef] else None

    def trace(self, arguments: Arguments) -> Trace:
        ties = self.ties(arguments)
        key = current_settings(), arguments.treedef, ties, tuple(map(as_traced, arguments.specs))
        if key not in self._traces:
            donated = arguments.having(self.donated)
            trace = trace_call(self.fn, arguments, ties, donated, self.out_shardings)
            self._traces.setdefault(key, trace)  # Another thread may be planning with its own.
        return self._traces[key]

    def _job(self, arguments: Arguments) -> Job:
        trace = self.trace(arguments)
        specs = enumerate(zip(arguments.specs, arguments.leaders, strict=True))
        sizes = tuple(shard_bytes(spec) if leader == i else 0 for i, (spec, leader) in specs)
        donated = arguments.unshared(trace.donated)
        if (key := (trace, sizes, donated, platform := _platform(arguments))) not in self._jobs:
            destinations: dict[int, Tier] = dict.fromkeys(trace.host_outputs, "host")
            if self.destination is not None:
                destinations = dict.fromkeys(range(len(trace.out_shardings)), self.destination)
            self._jobs[key] = Job(
                with_splits(trace.graph, [spec.sharding for spec in arguments.specs]),
                sizes,
                donated,
                trace.replaces,
                destinations,
                self.host_memory,
                platform,
                is_staged=self.destination is not None,
            )
        return self._jobs[key]

    def plan(self, arguments: Arguments, budget: int | None = None) -> Plan:
        budget = self._call_budget(arguments) if budget is None else budget
        key = self.trace(arguments), arguments.key
        if (found := self._plans.get(key)) is None or found[0] != budget:
            plan = make_plan(self._job(arguments), arguments.tiers, budget)
            found = self._plans[key] = budget, plan
        return found[1]

    def _call_budget(self, arguments: Arguments) -> int:
        if self.device_memory is not None:
            return self.device_memory
        if all(tier == "device" for tier in arguments.tiers):
            return budgets.UNLIMITED  # nothing to decide, so the allocator is the judge
        available = budgets.available_on_device(a_device(arguments.replicated), arguments)
        # Abstract arrays may stand for ones that have been placed, and have taken what was free.
        is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in arguments.leaves)
        return max(available, self._available_when_placed * is_abstract)

    def executable(self, arguments: Arguments, settings: Settings) -> tuple[Trace, Executable]:
        key = settings, arguments.key, self.ties(arguments)
        if (found := self._executables.get(key)) is None:
            trace = self.trace(arguments)
            found = self._executables[key] = trace, self._compile(trace, arguments)
        return found

    def _compile(self, trace: Trace, arguments: Arguments) -> Executable:
        """Plans and compiles, and plans again for less if the compiler needs more than planned."""
        platform, budget = a_device(arguments.replicated).platform, self._call_budget(arguments)
        options = self.options_for(platform)
        staged = self.destination or any(isinstance(leaf, Stored) for leaf in arguments.leaves)
        if budget == budgets.UNLIMITED and all(tier == "device" for tier in arguments.tiers):
            return compile_whole(trace, None, arguments, options)
        plan = self.plan(arguments, budget)
        while True:
            if staged or plan.disk_bytes:
                compiled = compile_stages(
                    trace, plan, arguments, options, self._reader, self.directory
                )
            else:
                compiled = compile_whole(trace, plan, arguments, options)
            # The CPU compiler counts host arrays as the device's.
            excess = 0 if platform == "cpu" else compiled.device_bytes - budget
            if excess <= 0:
                return compiled
            try:
                plan = self.plan(arguments, plan.device_bytes - excess)
            except BudgetError:
                raise BudgetError(budget, compiled.device_bytes) from None

    def choose_tiers(self, arguments: Arguments) -> list[Tier]:
        device = a_device(arguments.replicated)
        budget, host_budget = self.device_memory, self.host_memory
        if budget is None:
            self._available_when_placed = budgets.available_on_device(device, arguments)
            budget = self._available_when_placed * 9 // 10
        if host_budget is None:
            host_budget = budgets.available_on_host(device, arguments, budget)
        leaders = arguments.leaders
        pinned = {
            leaders[i] for argument in arguments.having(self.resident) for i in argument.leaves
        }
        arrays = (i for i in set(leaders) - pinned if hasattr(arguments.leaves[i], "shape"))
        placer = Placer(
            self._job(arguments),
            device_budget=budget,
            host_budget=host_budget,
            movable=sorted(i for i in arrays if arguments.leaves[i].shape),
            leaders=leaders,
            owners=[n for n, argument in enumerate(arguments) for _ in argument.leaves],
        )
        tiers, reserve = placer.choose_tiers(), 0
        # On an accelerator the compiler has the last word. The call will reuse this executable.
        while device.platform != "cpu" and any(map(holds_values, arguments.leaves)):
            try:
                placed = pretend_to_move(arguments.leaves, tiers, arguments.replicated)
                self.executable(dataclasses.replace(arguments, leaves=placed), current_settings())
                break
            except BudgetError as error:
                reserve += max(error.minimum - error.budget, budget // 64)
                if reserve > budget:
                    raise
                tiers = placer.choose_tiers(reserve)
        return tiers
