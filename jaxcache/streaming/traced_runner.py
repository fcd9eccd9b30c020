"""Runs a schedule under jit, as one XLA program, for arguments on the device and the host."""

from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.memory.stored import Tier
from jaxcache.streaming.runner import Request, Runner, bring, shapes
from jaxcache.streaming.schedule import Stage


def compiler_options(platform: str) -> dict[str, Any]:
    """The XLA flags that a streamed program needs on `platform`."""
    if platform not in ("gpu", "cuda", "rocm"):
        return {}
    # By default only a few copies may be in flight, and the rest of a stage's are not overlapped.
    return {"xla_gpu_experimental_parallel_async_compute_limit": 64}


@final
class TracedRunner(Runner):
    def start(self, stage: Stage, requests: list[Request], after: Any) -> tuple[Any, Any]:
        # Without the barrier XLA hoists every copy to the start of the program, and saves nothing.
        arrays, after = lax.optimization_barrier(([r.array for r in requests], after))
        gated = [r._replace(array=array) for r, array in zip(requests, arrays, strict=True)]
        return list(map(bring, gated, shapes(stage))), after

    def compute(self, stage: Stage, operands: list[Any], in_flight: Any) -> Sequence[Any]:
        return stage.graph(*operands, *(in_flight or ()))

    def store(self, arrays: list[Any], tiers: list[Tier]) -> list[Any]:
        return jax.device_put(arrays, jax.memory.Space.Host)

    def scan(self, step: Callable[..., Any], carry: Any, stacked: list[Any], like: Stage) -> Any:
        params = like.graph.nodes[0].params
        numbered = jnp.arange(params["length"], dtype=jnp.int32), stacked
        return lax.scan(lambda c, rows: step(c, *rows), carry, numbered, reverse=params["reverse"])

    def while_loop(self, test: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
        return lax.while_loop(test, step, carry)

    def switch(self, index: Any, branches: list[Callable[[], Any]]) -> Any:
        return lax.switch(index, branches)
