"""Compiling a plan with the runner that its tiers need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var, jaxpr_as_fun

from jaxcache.memory.spill import Directory
from jaxcache.memory.tiers import in_tier, tier_of
from jaxcache.streaming.arguments import Arguments
from jaxcache.streaming.plan import Plan
from jaxcache.streaming.read_ahead import ReadAhead
from jaxcache.streaming.staged_runner import StagedRunner
from jaxcache.streaming.traced_runner import TracedRunner
from jaxcache.streaming.tracing import Trace


class Executable(NamedTuple):
    run: Callable[[Sequence[Any]], Sequence[Any]]  # from a trace's inputs to its outputs
    device_bytes: int  # by the compiler's count


def program(trace: Trace, plan: Plan | None) -> Callable[..., Sequence[Any]]:
    """The call as one function to jit. If nothing moves, it is the function as it was traced."""
    if plan is None or not (plan.moved_bytes or plan.schedule.offloaded or plan.schedule.is_strict):
        return jaxpr_as_fun(trace.jaxpr)
    return lambda *inputs: TracedRunner(plan.window).run(plan.schedule, inputs)


def output_shardings(trace: Trace, arguments: Arguments) -> list[Any]:
    """Those that were asked for. Otherwise new state is split as the state that it replaces."""
    shardings = list(trace.out_shardings)
    for output, i in trace.replaces.items():
        sharding = arguments.specs[i].sharding
        if shardings[output] is None and sharding is not None and sharding.num_devices > 1:
            shardings[output] = sharding
    return shardings


def compile_whole(
    trace: Trace, plan: Plan | None, arguments: Arguments, options: Mapping[str, Any]
) -> Executable:
    tiers, specs, donated = arguments.tiers, arguments.specs, arguments.unshared(trace.donated)
    # An offloaded array that comes back unchanged goes around the program, not through it.
    kept = {
        output: i
        for output, i in trace.replaces.items()
        if tiers[i] != "device" and trace.graph.outputs[output] is trace.graph.inputs[i]
    }
    # JAX pairs donated buffers with outputs by shape and order, not by memory kind, and a wrong
    # pair aborts the process (jax 0.10.2). So the true pairs go first, in the same order.
    pairs = {o: i for o, i in trace.replaces.items() if i in donated and o not in kept}
    pairs = {o: i for i, o in {i: o for o, i in pairs.items()}.items()}  # one for each input
    inputs = list(dict.fromkeys([*pairs.values(), *range(len(specs))]))
    outputs = [
        o for o in dict.fromkeys([*pairs, *range(len(trace.out_shardings))]) if o not in kept
    ]
    fn, shardings = program(trace, plan), output_shardings(trace, arguments)

    def streamed(*leaves: Any) -> list[Any]:
        results = fn(*(leaf for _, leaf in sorted(zip(inputs, leaves, strict=True))))
        return [results[output] for output in outputs]

    jitted = jax.jit(
        streamed,
        donate_argnums=[
            slot
            for slot, i in enumerate(inputs)
            if slot < len(pairs) or (i in donated and tiers[i] == "device")
        ],
        out_shardings=[shardings[output] for output in outputs],
        compiler_options=dict(options),
    )
    compiled = jitted.lower(*(specs[i] for i in inputs)).compile()

    def run(leaves: Sequence[Any]) -> list[Any]:
        results = dict(zip(outputs, compiled(*[leaves[i] for i in inputs]), strict=True))
        results.update((output, leaves[i]) for output, i in kept.items())
        return [results[output] for output in range(len(results))]

    stats: Any = compiled.memory_analysis()
    total = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
    return Executable(run, total - stats.alias_size_in_bytes)


def compile_stages(
    trace: Trace,
    plan: Plan,
    arguments: Arguments,
    options: Mapping[str, Any],
    reader: ReadAhead,
    directory: Directory,
) -> Executable:
    donated = [plan.schedule.inputs[i] for i in arguments.unshared(trace.donated)]
    shardings = output_shardings(trace, arguments)
    pairs = zip(plan.schedule.outputs, shardings, strict=True)
    wanted = {
        var: in_tier(given, "device") for var, given in pairs if given and isinstance(var, Var)
    }
    runner = StagedRunner(plan, donated, arguments.replicated, options, reader, directory, wanted)

    def run(leaves: Sequence[Any]) -> list[Any]:
        return [
            jax.device_put(x, given) if given and tier_of(x) == "device" else x
            for x, given in zip(runner(*leaves), shardings, strict=True)
        ]

    excess = max(runner.compiled_working_bytes - max(plan.profile), 0)
    return Executable(run, plan.device_bytes + excess)
