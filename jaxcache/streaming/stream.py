"""`stream`: `jax.jit` for arguments that do not fit on the device."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from jaxcache.memory.abstract import holds_values, pretend_to_move
from jaxcache.memory.files import Directory
from jaxcache.memory.moves import move
from jaxcache.memory.sizes import Size, parse_size
from jaxcache.memory.stored import Stored, Tier
from jaxcache.memory.tiers import a_device, shard_bytes
from jaxcache.streaming import budgets, executable, modules, traced_runner
from jaxcache.streaming.arguments import Arguments, as_traced, unmark
from jaxcache.streaming.executable import Executable
from jaxcache.streaming.placement import choose_tiers
from jaxcache.streaming.plan import BudgetError, Job, Plan, make_plan
from jaxcache.streaming.read_ahead import ReadAhead
from jaxcache.streaming.roles import Names, Positions, Role
from jaxcache.streaming.tracing import Trace, call_on, trace_call


@jax.tree_util.register_static
class _Settings:
    """Stands for the JAX settings in force, such as x64 or the matmul precision."""


@jax.jit
def _probe() -> tuple[_Settings, jax.Array]:
    # jit traces this once per combination of settings. The array is a tracer under another jit.
    return _Settings(), jnp.zeros((), bool)


def stream(
    fn: Callable[..., Any],
    device_memory: Size | None = None,
    host_memory: Size | None = None,
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
    resident_argnums: Positions = None,
    out_shardings: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
    directory: Directory = None,
) -> "Stream":
    """`fn`, compiled to run within `device_memory` on arguments that may lie in any tier.

    Each offloaded array is brought to the device one stage before its use, and dropped after it.

    Args:
        fn: Any function that `jax.jit` or `nnx.jit` takes.
        device_memory: Bounds all that a call holds on one device. By default, what is free.
        host_memory: Bounds what `place` puts on the host. By default, most of the free RAM.
        resident_argnums: Arguments that `place` must keep on the device.
        directory: Where `place` spills what fits in neither budget.

    The other arguments are those of `jax.jit`.

    >>> import jax.numpy as jnp, jaxcache as jc
    >>> def mlp(weights, x):
    ...     for w in weights:
    ...         x = jnp.tanh(x @ w)
    ...     return x
    >>> run = jc.stream(mlp, device_memory="1MiB", host_memory=0)
    >>> weights, x = run.place([jnp.eye(256) * i for i in range(16)], jnp.ones(256))
    >>> run.plan(weights, x).device_bytes <= 2**20 < jc.report(weights).disk_bytes
    True
    >>> run(weights, x).shape
    (256,)
    """
    return Stream(
        fn,
        None if device_memory is None else parse_size(device_memory),
        None if host_memory is None else parse_size(host_memory),
        Role.of(fn, static_argnums, static_argnames),
        Role.of(fn, donate_argnums, donate_argnames),
        Role.of(fn, resident_argnums, None),
        out_shardings,
        dict(compiler_options or {}),
        directory,
    )


@dataclasses.dataclass(eq=False, repr=False)
class Stream:
    """What `stream` returns. Every method takes the function's own arguments."""

    _fn: Callable[..., Any]
    device_memory: int | None
    host_memory: int | None
    _static: Role
    _donated: Role
    _resident: Role
    _out_shardings: Any
    _options: dict[str, Any]
    _directory: Directory

    def __post_init__(self) -> None:
        if not callable(self._fn):
            raise TypeError(f"stream takes a function, not {self._fn!r}")
        if both := set(self._static.positions) & set(self._donated.positions):
            raise ValueError(f"arguments {sorted(both)} cannot be both static and donated")
        functools.update_wrapper(self, self._fn, updated=())
        self._reader = ReadAhead()
        self._has_modules: dict[Any, bool] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._plans: dict[Hashable, tuple[int, Plan]] = {}
        self._executables: dict[Hashable, tuple[Trace, Executable]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs, self._static)
        settings, zero = _probe()
        uncompiled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if uncompiled or arguments.is_traced or isinstance(zero, jax.core.Tracer):
            return self._call_inline(arguments)
        trace, compiled = self._executable(arguments, settings)
        outputs = compiled.run(arguments.leaves)
        count = trace.result_tree.num_leaves
        self._write_back(arguments, dict(zip(trace.updated, outputs[count:], strict=True)))
        result = trace.result_tree.unflatten(outputs[:count])
        return result if trace.result_ties is None else modules.tie(result, trace.result_ties)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """How a call on arguments that lie as these do would run. Nothing is compiled or moved."""
        arguments = Arguments.of(args, kwargs, self._static)
        return self._plan(arguments, self._call_budget(arguments))

    def place(self, *args: Any, **kwargs: Any) -> Any:
        """The arguments spread over the tiers, with as much on the device as fits.

        Returns a tuple of them or, if there are keyword arguments, `(args, kwargs)`.
        """
        arguments = Arguments.of(args, kwargs, self._static)
        tiers = self._choose_tiers(arguments)
        return self._like(arguments, self._move(arguments, tiers))

    def tiers(self, *args: Any, **kwargs: Any) -> Any:
        """As `place`, with the name of each array's tier instead of the array."""
        arguments = Arguments.of(args, kwargs, self._static)
        return self._like(arguments, self._choose_tiers(arguments))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles now what a call on such arguments would."""
        self._executable(Arguments.of(args, kwargs, self._static), _settings())

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The one XLA program that a call on device and host arguments is, as `jax.jit` traces."""
        arguments = Arguments.of(args, kwargs, self._static)
        if any(isinstance(leaf, Stored) for leaf in arguments.leaves):
            raise ValueError(
                "a call on Stored arrays runs stage by stage, so there is no one program: "
                "put the arguments on the device or the host, or see `plan`"
            )
        trace = self._trace(arguments, _settings())
        fn = executable.program(trace, self.plan(*args, **kwargs))

        def streamed(*args: Any, **kwargs: Any) -> Any:
            outputs = fn(*Arguments.of(args, kwargs, self._static).leaves)
            count = trace.result_tree.num_leaves
            result = trace.result_tree.unflatten(outputs[:count])
            return (result, outputs[count:]) if trace.updated else result

        return jax.jit(
            streamed,
            static_argnums=self._static.positions,
            static_argnames=self._static.names,
            donate_argnums=self._donated.positions,
            donate_argnames=self._donated.names,
            out_shardings=(self._out_shardings, None) if trace.updated else self._out_shardings,
            compiler_options=self.compiler_options(_device(arguments).platform),
        ).trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def compiler_options(self, platform: str) -> dict[str, Any]:
        """The XLA flags that the program is compiled with on `platform`."""
        return traced_runner.compiler_options(platform) | self._options

    def _ties(self, arguments: Arguments) -> tuple[int, ...] | None:
        if arguments.treedef not in self._has_modules:
            self._has_modules[arguments.treedef] = bool(modules.variables_in(arguments.tree))
        return modules.ties(arguments.tree) if self._has_modules[arguments.treedef] else None

    def _like(self, arguments: Arguments, leaves: Sequence[Any]) -> Any:
        tree = arguments.treedef.unflatten(leaves)
        ties = self._ties(arguments)
        args, kwargs = unmark(tree if ties is None else modules.tie(tree, ties))
        return (args, kwargs) if kwargs else args

    def _move(self, arguments: Arguments, tiers: Sequence[Tier]) -> list[Any]:
        real = [holds_values(leaf) for leaf in arguments.leaves]
        arrays, wanted = (list(compress(items, real)) for items in (arguments.leaves, tiers))
        default = None if arguments.is_traced else arguments.replicated
        moved = iter(move(arrays, wanted, default=default, directory=self._directory))
        return [
            next(moved) if is_real else pretend_to_move([leaf], [tier], default)[0]
            for leaf, tier, is_real in zip(arguments.leaves, tiers, real, strict=True)
        ]

    def _write_back(self, arguments: Arguments, updates: dict[int, Any]) -> None:
        if updates:
            modules.write_back(modules.variables_in(arguments.tree), updates)

    def _call_inline(self, arguments: Arguments) -> Any:
        """Under another transformation the outer program decides what is in memory when."""
        leaves = self._move(arguments, ["device"] * len(arguments.leaves))
        result, updates = call_on(self._fn, arguments, leaves, self._ties(arguments))
        self._write_back(arguments, updates)
        return result

    def _trace(self, arguments: Arguments, settings: _Settings) -> Trace:
        ties = self._ties(arguments)
        key = settings, arguments.treedef, ties, tuple(map(as_traced, arguments.specs))
        if key not in self._traces:
            donated = arguments.having(self._donated)
            self._traces[key] = trace_call(self._fn, arguments, ties, donated, self._out_shardings)
        return self._traces[key]

    def _job(self, arguments: Arguments) -> Job:
        trace = self._trace(arguments, _settings())
        specs = enumerate(zip(arguments.specs, arguments.leaders, strict=True))
        sizes = tuple(shard_bytes(spec) if leader == i else 0 for i, (spec, leader) in specs)
        donated = arguments.unshared(trace.donated)
        return Job(trace.graph, sizes, donated, trace.replaces, trace.host_outputs)

    def _plan(self, arguments: Arguments, budget: int) -> Plan:
        key = self._trace(arguments, _settings()), arguments.key
        if key not in self._plans or self._plans[key][0] != budget:
            self._plans[key] = budget, make_plan(self._job(arguments), arguments.tiers, budget)
        return self._plans[key][1]

    def _call_budget(self, arguments: Arguments) -> int:
        if self.device_memory is not None:
            return self.device_memory
        if all(tier == "device" for tier in arguments.tiers):
            return budgets.UNLIMITED  # nothing to decide, so the allocator is the judge
        return budgets.available_on_device(_device(arguments), arguments)

    def _executable(self, arguments: Arguments, settings: _Settings) -> tuple[Trace, Executable]:
        key = settings, arguments.key, self._ties(arguments)
        if (found := self._executables.get(key)) is None:
            trace = self._trace(arguments, settings)
            found = self._executables[key] = trace, self._compile(trace, arguments)
        return found

    def _compile(self, trace: Trace, arguments: Arguments) -> Executable:
        """Plans and compiles, and plans again for less if the compiler needs more than planned."""
        platform, budget = _device(arguments).platform, self._call_budget(arguments)
        options = self.compiler_options(platform)
        staged = any(isinstance(leaf, Stored) for leaf in arguments.leaves)
        if budget == budgets.UNLIMITED and all(tier == "device" for tier in arguments.tiers):
            return executable.compile_whole(trace, None, arguments, options)
        plan = self._plan(arguments, budget)
        while True:
            if staged:
                compiled = executable.compile_stages(
                    trace, plan, arguments, options, self._reader, self._directory
                )
            else:
                compiled = executable.compile_whole(trace, plan, arguments, options)
            # The CPU compiler counts host arrays as the device's.
            excess = 0 if platform == "cpu" else compiled.device_bytes - budget
            if excess <= 0:
                return compiled
            try:
                plan = self._plan(arguments, plan.device_bytes - excess)
            except BudgetError:
                raise BudgetError(budget, compiled.device_bytes) from None

    def _choose_tiers(self, arguments: Arguments) -> list[Tier]:
        device = _device(arguments)
        budget, host_budget = self.device_memory, self.host_memory
        if budget is None:
            budget = budgets.available_on_device(device, arguments) * 9 // 10
        if host_budget is None:
            host_budget = budgets.available_on_host(device, arguments, budget)
        leaders = arguments.leaders
        pinned = {
            leaders[i] for argument in arguments.having(self._resident) for i in argument.leaves
        }
        arrays = (i for i in set(leaders) - pinned if hasattr(arguments.leaves[i], "shape"))
        choose = functools.partial(
            choose_tiers,
            self._job(arguments),
            device_budget=budget,
            host_budget=host_budget,
            movable=sorted(i for i in arrays if arguments.leaves[i].shape),
            leaders=leaders,
            owners=[n for n, argument in enumerate(arguments) for _ in argument.leaves],
        )
        tiers, reserve = choose(), 0
        # On an accelerator the compiler has the last word. The call will reuse this executable.
        while device.platform != "cpu" and any(map(holds_values, arguments.leaves)):
            try:
                placed = pretend_to_move(arguments.leaves, tiers, arguments.replicated)
                self._executable(dataclasses.replace(arguments, leaves=placed), _settings())
                break
            except BudgetError as error:
                reserve += max(error.minimum - error.budget, budget // 64)
                if reserve > budget:
                    raise
                tiers = choose(reserve=reserve)
        return tiers


def _settings() -> _Settings:
    return jax.eval_shape(_probe)[0]


def _device(arguments: Arguments) -> Any:
    return a_device(arguments.replicated)
