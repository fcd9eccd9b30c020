"""A training step beside plain `jax.jit`, `jax.checkpoint` and JAX's host-offloading guide.

On an accelerator each one runs. Without, the bytes are the H100 compiler's and nothing is timed.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name

import jaxcache as jc
from benchmarks.measure import Result, ms, race
from jaxcache.memory.sizes import format_size

DEPTH, WIDTH, HIDDEN, ROWS = 24, 2048, 8192, 8192  # 3 GiB of weights
BUDGET = "2GiB"
OPTIMIZER = optax.adamw(1e-4)
OFFLOADING = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["x"],
    offload_src="device",
    offload_dst="pinned_host",
)


def layer(x, p):
    x = checkpoint_name(x, "x")
    return x + jax.nn.gelu(x @ p["up"]) @ p["down"], None


def make_step(body=layer, moments_on_host=False):
    def step(state, x):
        params, moments = state
        loss, grads = jax.value_and_grad(lambda p: jnp.mean(jax.lax.scan(body, x, p)[0] ** 2))(
            params
        )
        if moments_on_host:
            moments = jax.device_put(moments, jax.memory.Space.Device)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        if moments_on_host:
            moments = jax.device_put(moments, jax.memory.Space.Host)
        return (optax.apply_updates(params, updates), moments), loss

    return step


def make_state():
    up, down = jax.random.split(jax.random.key(0))
    params = {
        "up": jax.random.normal(up, (DEPTH, WIDTH, HIDDEN)) / WIDTH**0.5,
        "down": jax.random.normal(down, (DEPTH, HIDDEN, WIDTH)) / HIDDEN,
    }
    return params, OPTIMIZER.init(params)


def run() -> Iterator[Result]:
    jit = functools.partial(jax.jit, donate_argnums=0)
    offloading = jax.checkpoint(layer, policy=OFFLOADING, prevent_cse=False)
    recipes = {
        "`jax.jit`": (jit(make_step()), False),
        "`jax.checkpoint`": (jit(make_step(jax.checkpoint(layer, prevent_cse=False))), False),
        "offloaded activations": (jit(make_step(offloading)), False),
        "offloaded optimizer": (jit(make_step(moments_on_host=True)), True),
        "both offloaded": (jit(make_step(offloading, moments_on_host=True)), True),
    }
    ours = jc.stream(make_step(), BUDGET, "60GiB", donate_argnums=0)
    measure = by_compiler if jax.default_backend() == "cpu" else by_running
    own_bytes, own_seconds, plan = measure(ours, None)
    times = {}
    for name, (step, moments_on_host) in recipes.items():
        nbytes, times[name], _ = measure(step, moments_on_host)
        own, other = (
            format_size(size) + (f", {ms(seconds)}" if seconds else "")
            for size, seconds in ((own_bytes, own_seconds), (nbytes, times[name]))
        )
        goal = 10 if name == "`jax.jit`" else 2
        yield Result(
            "24-layer MLP, device memory", own, f"{other} ({name})", nbytes / own_bytes, goal
        )
    if own_seconds:
        yield beside_the_limit(own_seconds, times["`jax.jit`"], plan)


def by_compiler(step, moments_on_host):
    from tests import h100

    params, moments = jax.eval_shape(make_state)
    state = h100.specs(params), h100.specs(moments, "pinned_host" if moments_on_host else "device")
    args = state, h100.spec((ROWS, WIDTH), jnp.float32)
    if isinstance(step, jc.Stream):
        args = step.place(*args)
    return h100.compile(step, *args).device_bytes, None, None


def by_running(step, moments_on_host):
    (params, moments), x = make_state(), jax.random.normal(jax.random.key(1), (ROWS, WIDTH))
    state, plan = (params, jc.offload(moments) if moments_on_host else moments), None
    del params, moments
    if isinstance(step, jc.Stream):
        state, x = step.place(state, x)
        plan = step.plan(state, x)
    compiled = step.lower(state, x).compile()
    stats = compiled.memory_analysis()
    nbytes = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes

    def advance():
        nonlocal state
        state, loss = compiled(state, x)
        return state, loss

    return nbytes - stats.alias_size_in_bytes, race(4, jax.block_until_ready, step=advance)[0], plan


def beside_the_limit(seconds: float, compute: float, plan: jc.Plan) -> Result:
    """The limit is the longer of the resident step, and the same transfers with nothing else."""
    stored = sum(stage.stored_bytes for stage in plan.stages)
    block = jax.device_put(np.ones(256 << 20, np.uint8))
    on_host = jc.offload(block)
    (both_ways,) = race(
        5,
        jax.block_until_ready,
        copy=lambda: [(jc.onload(on_host), jc.offload(block)) for _ in range(8)],
    )
    (one_way,) = race(5, jax.block_until_ready, copy=lambda: [jc.onload(on_host) for _ in range(8)])
    low, high = sorted((stored, plan.moved_bytes - stored))
    transfer = (low * both_ways + (high - low) * one_way) / (8 * block.nbytes)
    peer = f"{ms(compute)} (compute), {ms(transfer)} (transfers)"
    return Result(
        "24-layer MLP, step time", ms(seconds), peer, max(compute, transfer) / seconds, 0.8
    )
