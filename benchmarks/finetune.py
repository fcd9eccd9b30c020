"""Training SmolLM2-135M on a CPU with its state on disk: peak memory, beside the resident run."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import flax.nnx  # noqa: F401 (counted among the imports)
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import interop
import jaxcache as jc
from benchmarks.measure import MODEL, Result, ms
from jaxcache.memory.sizes import format_size

BUDGET = "384MiB"


def run() -> Iterator[Result]:
    ours, resident = (
        json.loads(subprocess.check_output([sys.executable, "-m", __name__, way]))
        for way in ("disk", "resident")
    )
    np.testing.assert_allclose(ours["losses"], resident["losses"], rtol=1e-5)
    own, other = (f"{format_size(x['peak'])}, {ms(x['seconds'])} a step" for x in (ours, resident))
    work = f"SmolLM2-135M, state on disk, {BUDGET}: peak memory"
    yield Result(work, own, f"{other} (`jax.jit`)", resident["peak"] / ours["peak"], 3)


def train(way: str) -> dict:
    """The peak is per process, and is counted above what the imports took."""
    imports = psutil.Process().memory_info().rss
    model, optimizer = interop.load_model(MODEL, dtype="float32"), optax.adamw(1e-5)
    tokens = jnp.array(np.random.default_rng(0).integers(0, 4000, (2, 128)))

    def loss(params, tokens):
        logits, _ = model.step(params, None, tokens, jnp.indices(tokens.shape)[1])
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    def step(state, tokens):
        value, grads = jax.value_and_grad(loss)(state[0], tokens)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    def make_state(params):
        return params, optimizer.init(params)

    if way == "disk":
        state = jc.init(make_state, model.params, to="disk")
        compiled = jc.stream(step, BUDGET, donate_argnums=0)
    else:
        state, compiled = make_state(jc.onload(model.params)), jax.jit(step, donate_argnums=0)
    losses, seconds = [], []
    for _ in range(6):
        started = time.perf_counter()
        state, value = compiled(state, tokens)
        losses.append(float(value))
        seconds.append(time.perf_counter() - started)
    # Not `ru_maxrss`, which a process inherits from its parent.
    status = Path("/proc/self/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 - imports
    return {"peak": peak, "losses": losses, "seconds": np.median(seconds[1:])}


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1])))
