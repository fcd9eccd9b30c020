"""Streamed functions, on a convolutional network, beside `jax.jit` with all on the device."""

from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import jaxcache as jc
from benchmarks.measure import Result
from benchmarks.survey.timing import beside, looping, random

OPTIMIZER = optax.sgd(1e-3, momentum=0.9)


def network(kernels, x):
    for kernel in kernels:
        y = jax.lax.conv_general_dilated(x, kernel, [1], "SAME", None, None, ("NWC", "WIO", "NWC"))
        x += jax.nn.gelu(y)
    return x


def train_step(state, x):
    grads = jax.grad(lambda kernels: jnp.square(network(kernels, x)).mean())(state[0])
    updates, moments = OPTIMIZER.update(grads, state[1])
    return optax.apply_updates(state[0], updates), moments


def run(is_large: bool, folder: Path) -> Iterator[Result]:
    depth, width, budget = (20, 1200, "160MB") if is_large else (3, 24, "1MB")
    kernels, x = [random(3, width, width) / (i + 2) for i in range(depth)], random(3, 50, width)
    size, plain = "346 MB of weights" if is_large else "21 kB of weights", jax.jit(network)
    peer = "`jax.jit`", lambda: plain(kernels, x)
    run = jc.stream(network)
    yield beside(f"`stream`, {size}, resident", lambda: run(kernels, x), *peer)
    for tier in "host", "disk":
        run, parked = jc.stream(network, budget), jc.offload(kernels, tier)
        yield beside(f"`stream`, {size}, {tier}", lambda: run(parked, x), *peer)  # noqa: B023

    def make_state(kernels):
        return kernels, OPTIMIZER.init(kernels)

    built = jax.jit(make_state)
    yield beside(
        f"`init` on the host, {size}",
        lambda: jc.init(make_state, kernels),
        "`jax.jit` and `offload`",
        lambda: jc.offload(built(kernels)),
    )
    specs = jax.eval_shape(make_state, kernels)

    def planned():
        step = jc.stream(lambda *args: train_step(*args), budget, donate_argnums=0)
        return step.plan(*step.place(specs, x))

    lowered = lambda: jax.jit(lambda *args: train_step(*args)).lower(specs, x)  # noqa: E731
    yield beside(f"`place` and `plan`, training, {size}", planned, "tracing and lowering", lowered)
    ours = jc.stream(train_step, budget, donate_argnums=0, resident_argnums=1)
    theirs = jax.jit(train_step, donate_argnums=0)
    yield beside(
        f"`stream`, training, {size}, host",
        looping(lambda state: ours(state, x), jc.init(make_state, kernels)),
        "`jax.jit`",
        looping(lambda state: theirs(state, x), built(kernels)),
    )
