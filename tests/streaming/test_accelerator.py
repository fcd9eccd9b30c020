"""The allocator's own peak, on a real accelerator. A peak is per process, so each case has one."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcache as jc

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")

BUDGET = 384 << 20


def unrolled(weights, x):
    for w in weights:
        x = jnp.tanh(jnp.dot(x, w, precision="highest"))
    return x


def scanned(weights, x):
    return jax.lax.scan(lambda x, w: (unrolled([w], x), None), x, weights)[0]


@pytest.mark.parametrize("style", ["unrolled", "scanned"])
@pytest.mark.parametrize("host_memory", ["8GiB", "0"], ids=["host", "disk"])
@pytest.mark.parametrize("job", ["infer", "train"])
def test_the_values_are_right_and_the_peak_is_within_the_budget(job, style, host_memory):
    subprocess.run([sys.executable, __file__, job, style, host_memory], check=True)


def infer(style, host_memory):
    rng = np.random.default_rng(0)
    stack = rng.standard_normal((64, 2048, 2048), np.float32) / np.float32(2048**0.5)  # 1 GiB
    expected = x = rng.standard_normal((256, 2048), np.float32)
    for w in stack:
        expected = np.tanh(expected @ w)
    fn, weights = (scanned, stack) if style == "scanned" else (unrolled, list(stack))
    run = jc.stream(fn, BUDGET, host_memory)
    args = run.place(weights, x)
    for _ in range(3):
        np.testing.assert_allclose(run(*args), expected, atol=1e-4)
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    assert 0 < peak <= BUDGET, f"{peak=}\n{run.plan(*args)}"


def train(style, host_memory):
    """The momentum is a sum of gradients, so it shows a wrong one."""
    rng, tx = (
        np.random.default_rng(0),
        optax.chain(optax.clip_by_global_norm(1e9), optax.sgd(0.01, 0.5)),
    )
    stack = rng.standard_normal((32, 2048, 2048), np.float32) / np.float32(2048**0.5)
    x = rng.standard_normal((2048, 2048), np.float32)
    fn, weights = (scanned, stack) if style == "scanned" else (unrolled, list(stack))

    def step(state, x):
        grads = jax.grad(lambda w: jnp.mean(fn(w, x) ** 2))(state[0])
        updates, moments = tx.update(grads, state[1])
        return optax.apply_updates(state[0], updates), moments

    run = jc.stream(step, BUDGET, host_memory, donate_argnums=0)
    moments = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(tx.init, weights))
    state, placed = run.place((weights, moments), x)
    for _ in range(2):
        state = run(state, placed)
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    assert 0 < peak <= BUDGET, f"{peak=}\n{run.plan(state, placed)}"
    resident = jax.jit(step)
    expected = resident(resident((weights, moments), x), x)
    for got, want in zip(*map(jax.tree.leaves, (state[1], expected[1])), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * float(abs(want).max()))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
