"""A Llama-3-8B-shaped training step: the H100 compiler's plan for it, and the time to plan."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxcache as jc
from benchmarks import llama_step
from benchmarks.measure import Result
from jaxcache.memory.sizes import format_size, parse_size
from tests import h100

BUDGET, HOST = "10GiB", "160GiB"


def run() -> Iterator[Result]:
    for style in "unrolled", "scanned":
        for depth in 16, 32, 64:
            shape = llama_step.LLAMA_3_8B._replace(depth=depth)
            params = llama_step.abstract_params(shape, style == "scanned")
            state = params, jax.eval_shape(llama_step.OPTIMIZER.init, params)
            tokens = h100.spec((1, 4096), jnp.int32)
            started = time.perf_counter()
            jax.make_jaxpr(llama_step.make_step(shape))(h100.specs(state), tokens)
            tracing = time.perf_counter() - started

            step = jc.stream(llama_step.make_step(shape), BUDGET, donate_argnums=0)
            args = h100.specs(state, "pinned_host"), tokens
            started = time.perf_counter()
            step.plan(*args)
            planning, allowed = time.perf_counter() - started, 2 * tracing + 2
            times = f"{planning:.1f} s", f"{allowed:.1f} s (twice the tracing, and 2 s)"
            yield Result(
                f"Tracing and planning, {depth} layers {style}", *times, allowed / planning, 1
            )
            if depth != llama_step.LLAMA_3_8B.depth:
                continue
            compiled = h100.compile(step, *args)
            for tier, used, limit in (
                ("device", compiled.device_bytes, BUDGET),
                ("host", compiled.host_bytes, HOST),
            ):
                work = f"Llama-3-8B-shaped step, {style}, on the {tier}"
                yield Result(
                    work, format_size(used), f"{limit} (the goal)", parse_size(limit) / used, 1
                )
