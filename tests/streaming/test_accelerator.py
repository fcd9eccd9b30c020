"""The allocator's own peak, on a real accelerator. A peak is per process, so each case has one."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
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
def test_the_peak_is_within_the_budget(style, host_memory):
    subprocess.run([sys.executable, __file__, style, host_memory], check=True)


def main(style, host_memory):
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


if __name__ == "__main__":
    main(*sys.argv[1:])
