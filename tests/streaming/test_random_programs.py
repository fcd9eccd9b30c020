"""Seeded random training programs at random budgets, against `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcache as jc
from tests.streaming.training import assert_close, normal

pytestmark = pytest.mark.usefixtures("small_budgets", "exact_products")

WIDTH, DEPTH = 32, 3

# Each takes the running value, any earlier one, a matrix and a stack of matrices.
BLOCKS = [
    lambda x, old, w, ws: jnp.tanh(x @ w),
    lambda x, old, w, ws: x * jax.nn.sigmoid(old @ w.T),
    lambda x, old, w, ws: jax.nn.softmax(x @ old.T / 8) @ (old @ w),
    lambda x, old, w, ws: jax.nn.standardize(x) * w[3] + old,
    lambda x, old, w, ws: x + w[jnp.argmax(old, 1)],
    lambda x, old, w, ws: jnp.sin(x @ ws[1]) + old @ ws.mean(0),
    lambda x, old, w, ws: lax.scan(lambda x, w: (jnp.tanh(x @ w + old), None), x, ws)[0],
    lambda x, old, w, ws: lax.scan(lambda x, v: (jnp.cos(x @ (v + w)),) * 2, x, ws, reverse=True)[
        1
    ].mean(0),
    lambda x, old, w, ws: lax.cond(x[0, 0] > 0, lambda: jnp.tanh(x @ w), lambda: old @ ws[0]),
    lambda x, old, w, ws: jax.checkpoint(lambda x: jnp.tanh(jnp.tanh(x @ w) @ ws[2]))(x),
    lambda x, old, w, ws: jnp.concatenate(jnp.split(jnp.tanh(x @ w), 2, 1)[::-1], 1) - old,
]
# Each takes a weight, its moment, its gradient and the norm of all gradients.
UPDATES = [
    lambda p, m, g, norm: (p - g / 9, m),
    lambda p, m, g, norm: (p - (m + g) / 9, m / 2 + g),
    lambda p, m, g, norm: (p - g / (1 + norm), jnp.maximum(m, abs(g))),
    lambda p, m, g, norm: (p - g / (1 + jnp.abs(g).max()), m + (g * g).mean(-1, keepdims=True)),
    lambda p, m, g, norm: (m - g, p),
    lambda p, m, g, norm: (p - m[::-1] / 9, g),
    lambda p, m, g, norm: lax.cond(norm < 1, lambda: (p - g, m + 1), lambda: (p, m)),
]


def random_program(rng):
    layers = [
        (rng.choice(BLOCKS), rng.integers(i + 1), rng.integers(5), rng.integers(2))
        for i in range(7)
    ]
    updates = [rng.choice(UPDATES) for _ in range(7)]

    def loss(params, x):
        history = [x]
        for block, old, matrix, stack in layers:
            history.append(block(history[-1], history[old], params[matrix], params[5 + stack]))
        return jnp.mean(history[-1] ** 2), history[3]

    def step(state, x):
        (value, kept), grads = jax.value_and_grad(loss, has_aux=True)(state[0], x)
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in grads))
        new = [update(*own, norm) for update, *own in zip(updates, *state, grads, strict=True)]
        return tuple(map(list, zip(*new, strict=True))), value, kept

    def leaves(first):
        return [normal(first + i, *[DEPTH] * (i > 4), WIDTH, WIDTH) / 6 for i in range(7)]

    return step, (leaves(0), leaves(10)), normal(20, int(rng.choice([8, 40])), WIDTH)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 24))]
)
def test_the_values_match_and_the_plan_keeps_to_its_budget(seed):
    rng = np.random.default_rng(seed)
    step, state, x = random_program(rng)
    expected = jax.jit(step)(state, x)
    options = {"host_memory": [0, 20_000, "1GB", "1GB"][seed % 4], "donate_argnums": 0}
    whole = jc.stream(step, "1GB", **options).plan(state, x).device_bytes
    with pytest.raises(jc.BudgetError) as refusal:
        jc.stream(step, 0, **options).place(state, x)
    least = refusal.value.minimum
    budget = least + int((whole - least) * rng.random() ** 2) * (seed % 5 > 0)
    run = jc.stream(step, budget, **options)
    args = run.place(state, x)
    assert run.plan(*args).device_bytes <= budget
    assert_close(run(*args), expected)
