"""`stream`: `jax.jit` for arguments that do not fit on the device."""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax

from jaxcache.memory.abstract import holds_values, pretend_to_move
from jaxcache.memory.interrupts import uninterrupted
from jaxcache.memory.moves import move
from jaxcache.memory.sizes import Size, parse_size
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Stored, Tier
from jaxcache.memory.tiers import a_device
from jaxcache.streaming import executable, modules
from jaxcache.streaming.arguments import Arguments, unmark
from jaxcache.streaming.compiler import Compiler, current_settings, probe
from jaxcache.streaming.plan import Plan
from jaxcache.streaming.roles import Names, Positions, Role
from jaxcache.streaming.tracing import call_on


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
    The function's own values, such as activations and gradients, leave the device if they must.

    Args:
        fn: Any function that `jax.jit` or `nnx.jit` takes.
        device_memory: Bounds all that a call holds on one device. By default, what is free.
        host_memory: Bounds what `place` puts on the host, and the function's own values that wait
            there. By default, `place` takes most of the free RAM.
        resident_argnums: Arguments that `place` must keep on the device.
        directory: Where the spill files go, for what fits in neither budget.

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
    if not callable(fn):
        raise TypeError(f"stream takes a function, not {fn!r}")
    static = Role.of(fn, static_argnums, static_argnames)
    donated = Role.of(fn, donate_argnums, donate_argnames)
    if both := set(static.positions) & set(donated.positions):
        raise ValueError(f"arguments {sorted(both)} cannot be both static and donated")
    compiler = Compiler(
        fn,
        None if device_memory is None else parse_size(device_memory),
        None if host_memory is None else parse_size(host_memory),
        donated,
        Role.of(fn, resident_argnums, None),
        out_shardings,
        dict(compiler_options or {}),
        directory,
    )
    return Stream(compiler, static)


class Stream:
    """A function that runs within a memory budget, as `stream` returns it.

    Every method but `compiler_options` takes the function's own arguments.
    """

    def __init__(self, compiler: Compiler, static: Role) -> None:
        functools.update_wrapper(self, compiler.fn, updated=())
        self._compiler, self._static = compiler, static

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs, self._static)
        settings, zero = probe()
        uncompiled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if uncompiled or arguments.is_traced or isinstance(zero, jax.core.Tracer):
            return self._call_inline(arguments)
        try:
            trace, compiled = self._compiler.executable(arguments, settings)
        except ValueError as error:  # jax 0.10.2 wraps whatever stops a comparison of two treedefs.
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise error.__cause__ from None
            raise
        count = trace.result_tree.num_leaves
        # Stopping would leave modules half updated, or holding arrays that were donated.
        with uninterrupted() if trace.updated else contextlib.nullcontext():
            outputs = compiled.run(arguments.leaves)
            self._write_back(arguments, dict(zip(trace.updated, outputs[count:], strict=True)))
        result = trace.result_tree.unflatten(outputs[:count])
        return result if trace.result_ties is None else modules.tie(result, trace.result_ties)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """How a call on arguments that lie as these do would run. Nothing is compiled or moved."""
        arguments = Arguments.of(args, kwargs, self._static)
        return self._compiler.plan(arguments)

    def place(self, *args: Any, **kwargs: Any) -> Any:
        """The arguments spread over the tiers, with as much on the device as fits.

        Returns a tuple of them or, if there are keyword arguments, `(args, kwargs)`.
        """
        arguments = Arguments.of(args, kwargs, self._static)
        tiers = self._compiler.choose_tiers(arguments)
        return self._like(arguments, self._move(arguments, tiers, arguments.replicated))

    def tiers(self, *args: Any, **kwargs: Any) -> Any:
        """As `place`, with the name of each array's tier instead of the array."""
        arguments = Arguments.of(args, kwargs, self._static)
        return self._like(arguments, self._compiler.choose_tiers(arguments))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles now what a call on such arguments would."""
        self._compiler.executable(Arguments.of(args, kwargs, self._static), current_settings())

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The one XLA program that a call on device and host arguments is, as `jax.jit` traces."""
        arguments = Arguments.of(args, kwargs, self._static)
        trace, plan = self._compiler.trace(arguments), self._compiler.plan(arguments)
        if plan.disk_bytes or any(isinstance(leaf, Stored) for leaf in arguments.leaves):
            raise ValueError(
                "a call on Stored arrays, or one that spills to disk, runs stage by stage, so "
                "there is no one program: keep to the device and the host, or see `plan`"
            )
        fn = executable.program(trace, plan)

        def streamed(*args: Any, **kwargs: Any) -> Any:
            outputs = fn(*Arguments.of(args, kwargs, self._static).leaves)
            count = trace.result_tree.num_leaves
            result = trace.result_tree.unflatten(outputs[:count])
            return (result, outputs[count:]) if trace.updated else result

        shardings = self._compiler.out_shardings
        return jax.jit(
            streamed,
            static_argnums=self._static.positions,
            static_argnames=self._static.names,
            donate_argnums=self._compiler.donated.positions,
            donate_argnames=self._compiler.donated.names,
            out_shardings=(shardings, None) if trace.updated else shardings,
            compiler_options=self.compiler_options(a_device(arguments.replicated).platform),
        ).trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program of `trace`, lowered."""
        return self.trace(*args, **kwargs).lower()

    def compiler_options(self, platform: str) -> dict[str, Any]:
        """The XLA flags that the program is compiled with on `platform`."""
        return self._compiler.options_for(platform)

    def _like(self, arguments: Arguments, leaves: Sequence[Any]) -> Any:
        tree = arguments.treedef.unflatten(leaves)
        ties = self._compiler.ties(arguments)
        args, kwargs = unmark(tree if ties is None else modules.tie(tree, ties))
        return (args, kwargs) if kwargs else args

    def _move(self, arguments: Arguments, tiers: Sequence[Tier], default: Any = None) -> list[Any]:
        real = [holds_values(leaf) for leaf in arguments.leaves]
        arrays, wanted = (list(compress(items, real)) for items in (arguments.leaves, tiers))
        moved = iter(move(arrays, wanted, default=default, directory=self._compiler.directory))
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
        result, updates = call_on(
            self._compiler.fn, arguments, leaves, self._compiler.ties(arguments)
        )
        self._write_back(arguments, updates)
        return result
