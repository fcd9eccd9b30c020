"""Device memory and overlap, by the H100 compiler's own plan."""

import functools
import itertools
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from interop.models import abstract_model
from tests import h100
from tests.streaming import training

pytestmark = h100.needs_compiler

MiB, GiB = 2**20, 2**30
DEPTH = 16
SHAPES = {"gate": (4096, 8192), "up": (4096, 8192), "down": (8192, 4096)}  # 3 GiB in all


def layer(x, w):
    return x + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def unrolled(weights, x):
    for w in weights:
        x = layer(x, w)
    return x


def scanned(weights, x):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]


def arguments(fn, rows):
    def weights(*stack):
        return {k: h100.spec((*stack, *s), jnp.bfloat16, "pinned_host") for k, s in SHAPES.items()}

    x = h100.spec((rows, 4096), jnp.bfloat16)
    return weights(DEPTH) if fn is scanned else [weights()] * DEPTH, x


def copies(hlo):
    """The bytes of each copy from the host, and whether a product runs while it is in flight."""
    found, in_flight = [], {}
    for name, result, operation, operand in re.findall(r"%(\S+) = (.*?) ([\w-]+)\((\S*)", hlo):
        if operation.endswith("-start") and "S(5)" in result:
            in_flight[name] = False
        elif operation.endswith("-done") and (source := operand.strip("%),")) in in_flight:
            shape = re.match(r"bf16\[([\d,]+)\]", result)[1]
            found.append((2 * math.prod(map(int, shape.split(","))), in_flight.pop(source)))
        elif re.match("gemm_fusion|custom-call|cublas", name) and "computation" not in name:
            in_flight = dict.fromkeys(in_flight, True)
    return found


@pytest.mark.parametrize("fn", [unrolled, scanned])
@pytest.mark.parametrize(
    ("budget", "rows"), [(100 * MiB, 8), (160 * MiB, 8), (256 * MiB, 512), (2 * GiB, 4096)]
)
@pytest.mark.parametrize("placed", [False, True], ids=["on_host", "placed"])
def test_an_mlp_stays_within_its_budget(fn, budget, rows, placed):
    run = jc.stream(fn, budget, host_memory="1TB")
    args = run.place(*arguments(fn, rows)) if placed else arguments(fn, rows)
    compiled = h100.compile(run, *args)
    assert compiled.device_bytes <= budget
    assert compiled.host_bytes == run.plan(*args).host_bytes  # nothing is copied on the host


def test_fetching_by_hand_saves_nothing():
    """The reason for the barriers."""
    by_hand = jax.jit(lambda ws, x: unrolled(jax.device_put(ws, jax.memory.Space.Device), x))
    assert h100.compile(by_hand, *arguments(unrolled, 512)).device_bytes > 2 * GiB


@pytest.mark.parametrize("fn", [unrolled, scanned])
@pytest.mark.parametrize("budget", [256 * MiB, 8 * GiB], ids=["one_matrix", "several"])
def test_each_stage_is_fetched_while_the_one_before_computes(fn, budget):
    run, args = jc.stream(fn, budget), arguments(fn, 512)
    stages = run.plan(*args).stages
    first = (stages[0].bodies[0].stages if fn is scanned else stages)[0]
    found = copies(h100.compile(run, *args).hlo)
    once = 3 * GiB // DEPTH + first.fetched_bytes if fn is scanned else 3 * GiB
    assert sum(size for size, _ in found) == once
    # Nothing comes before the first stage. Every other byte is overlapped.
    assert sum(size for size, overlapped in found if not overlapped) == first.fetched_bytes


def test_a_70b_decoding_step_fits_in_8_gib(tmp_path):
    config = {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = abstract_model(tmp_path, "bfloat16")
    assert round(jc.report(model.params).device_bytes / 1e9) == 141
    cache, ids = jax.eval_shape(lambda: model.init_cache(1, 4096)), h100.spec((1, 1), jnp.int32)
    run = jc.stream(model.step, "8GiB", host_memory="1TB", donate_argnums=1)
    args = run.place(*h100.specs((model.params, cache)), ids, ids)
    compiled = h100.compile(run, *args)
    assert 7 * GiB < compiled.device_bytes <= 8 * GiB
    found = copies(compiled.hlo)
    assert (
        sum(size for size, overlapped in found if overlapped) > 0.99 * run.plan(*args).moved_bytes
    )


def mlp_step(fn, optimizer):
    """24 layers, with 3 GiB of fp32 weights."""

    def block(x, p):
        return x + jax.nn.gelu(x @ p["up"]) @ p["down"]

    def weights(*stack):
        shapes = {"up": (*stack, 2048, 8192), "down": (*stack, 8192, 2048)}
        return {name: h100.spec(shape, jnp.float32) for name, shape in shapes.items()}

    params = weights(24) if fn is training.scanned else [weights()] * 24
    tx = training.OPTIMIZERS[optimizer]
    state = h100.specs((params, *jax.eval_shape(lambda p: (tx.init(p), jax.random.key(0)), params)))
    step = training.train_step(functools.partial(fn, layer=block), tx)
    return step, state, h100.spec((2048, 2048), jnp.float32)


@pytest.mark.parametrize(
    ("fn", "optimizer"),
    [
        (training.unrolled, "adamw"),
        pytest.param(training.unrolled, "clipped", marks=pytest.mark.slow),
        (training.scanned, "adamw"),
        (training.scanned, "clipped"),
    ],
)
def test_training_takes_a_tenth_of_jit_s_memory(fn, optimizer):
    step, *args = mlp_step(fn, optimizer)
    budget = h100.compile(jax.jit(step, donate_argnums=0), *args).device_bytes // 10
    run = jc.stream(step, budget, "1TB", donate_argnums=0)
    args = run.place(*args)
    compiled = h100.compile(run, *args)
    assert compiled.device_bytes <= budget
    assert compiled.host_bytes <= 1.1 * run.plan(*args).host_bytes  # state is updated in place


@pytest.mark.parametrize(
    ("fn", "optimizer"),
    [
        pytest.param(training.unrolled, "adamw", marks=pytest.mark.slow),
        (training.scanned, "clipped"),
    ],
)
def test_ten_budgets_from_the_least_to_resident(fn, optimizer):
    step, *args = mlp_step(fn, optimizer)
    with pytest.raises(jc.BudgetError) as refusal:
        jc.stream(step, 0, "1TB", donate_argnums=0).place(*args)
    resident = h100.compile(jax.jit(step, donate_argnums=0), *args).device_bytes
    moved = []
    for budget in np.linspace(refusal.value.minimum, resident, 10).astype(int).tolist():
        run = jc.stream(step, budget, "1TB", donate_argnums=0)
        placed = run.place(*args)
        assert h100.compile(run, *placed).device_bytes <= budget
        moved.append(run.plan(*placed).moved_bytes)
    assert all(a > b or a == b == 0 for a, b in itertools.pairwise(moved)), moved
    assert moved[-1] == 0
