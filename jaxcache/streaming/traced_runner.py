"""Runs a schedule under jit, as one XLA program, for arguments on the device and the host."""

from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.graph.graph import aval_of
from jaxcache.memory.tiers import traced_in
from jaxcache.streaming.host_slices import Request, bring, write_rows
from jaxcache.streaming.runner import Runner, shapes
from jaxcache.streaming.schedule import Stage, Store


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

    def hold(self, after: Any) -> Any:
        return lax.optimization_barrier(after)

    def store(self, store: Store, array: Any, target: Any, reading: list[Any]) -> Any:
        space = jax.memory.Space.Device if store.tier == "device" else jax.memory.Space.Host
        if store.start is None:
            return jax.device_put(array, space)
        if target is None:
            aval = aval_of(store.target)
            target = lax.empty(aval.shape, aval.dtype)
        target = target if store.tier == "device" else traced_in(target, "host")
        if reading:  # Otherwise XLA copies the whole array, so that the read cannot see the write.
            array, _ = lax.optimization_barrier((array, reading))
        return write_rows(target, jax.device_put(array, space), store.start)

    def scan(self, step: Callable[..., Any], carry: Any, stacked: list[Any], like: Stage) -> Any:
        params = like.graph.nodes[0].params
        numbered = jnp.arange(params["length"], dtype=jnp.int32), stacked
        return lax.scan(lambda c, rows: step(c, *rows), carry, numbered, reverse=params["reverse"])

    def while_loop(self, test: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
        return lax.while_loop(test, step, carry)

    def switch(self, index: Any, branches: list[Callable[[], Any]]) -> Any:
        return lax.switch(index, branches)
