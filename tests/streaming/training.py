"""Training steps in the styles that people write them. Each gives `step, state, batch`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jaxcache as jc

DEPTH, WIDTH, ROWS = 6, 64, 48
MATRIX_BYTES = 4 * WIDTH * WIDTH


def normal(seed, *shape):
    return jnp.array(np.random.default_rng(seed).standard_normal(shape, np.float32))


def layers():
    return [
        {"w": normal(i, WIDTH, WIDTH) / 8, "b": normal(50 + i, WIDTH) / 8} for i in range(DEPTH)
    ]


def stack():
    return jax.tree.map(lambda *rows: jnp.stack(rows), *layers())


def layer(x, p):
    return x + jax.nn.gelu(x @ p["w"] + p["b"]) / 2


def unrolled(params, x, key, layer=layer):
    return functools.reduce(layer, params, x)


def scanned(params, x, key, layer=layer):
    return jax.lax.scan(lambda x, p: (layer(x, p), None), x, params)[0]


def indexed(params, x, key):
    return unrolled([jax.tree.map(lambda w, i=i: w[i], params) for i in (0, 1, 3, 4, 5)], x, key)


def unstacked(params, x, key):
    rows = zip(jnp.unstack(params["w"]), jnp.unstack(params["b"]), strict=True)
    return unrolled([{"w": w, "b": b} for w, b in rows], x, key)


def in_bf16(model):
    def cast(params, x, key):
        params, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x))
        return model(params, x, key).astype(jnp.float32)

    return cast


def with_dropout(params, x, key):
    def body(x, inputs):
        p, key = inputs
        return layer(x * jax.random.bernoulli(key, 0.9, x.shape), p), None

    return jax.lax.scan(body, x, (params, jax.random.split(key, DEPTH)))[0]


def tied(params, x, key):
    ids = jnp.argmax(x, -1)
    return unrolled(params["layers"], params["table"][ids], key) @ params["table"].T


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(DEPTH):
            x = x + linen.Dropout(0.1, deterministic=False)(
                linen.Dense(WIDTH)(linen.LayerNorm()(x))
            )
        return x


MODELS = {
    "unrolled": (unrolled, layers),
    "scanned": (scanned, stack),
    "indexed": (indexed, stack),
    "unstacked": (unstacked, stack),
    "checkpointed": (functools.partial(unrolled, layer=jax.checkpoint(layer)), layers),
    "scanned_checkpointed": (functools.partial(scanned, layer=jax.checkpoint(layer)), stack),
    "checkpointed_whole": (jax.checkpoint(unrolled), layers),
    "bf16": (in_bf16(unrolled), layers),
    "scanned_bf16": (in_bf16(scanned), stack),
    "dropout": (with_dropout, stack),
    "tied": (tied, lambda: {"layers": layers(), "table": normal(9, 4 * WIDTH, WIDTH) / 8}),
    "linen": (
        lambda params, x, key: Linen().apply(params, x, rngs={"dropout": key}),
        lambda: Linen().init(jax.random.key(0), jnp.ones((1, WIDTH))),
    ),
}

OPTIMIZERS = {
    "adamw": optax.adamw(1e-3),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-3)),
    "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=32),
    "lion": optax.lion(1e-4),
    "momentum": optax.sgd(1e-2, 0.9),
    "muon": optax.contrib.muon(1e-3),
    "multi_steps": optax.MultiSteps(optax.adamw(1e-3), 3),
    "if_finite": optax.apply_if_finite(optax.adamw(1e-3), 3),
}


def train_step(model, optimizer):
    def step(state, x):
        params, moments, key = state
        key, used = jax.random.split(key)
        loss, grads = jax.value_and_grad(lambda p: jnp.mean(model(p, x, used) ** 2))(params)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments, key), loss

    return step


def problem(model="unrolled", optimizer="adamw"):
    (apply, make), tx = MODELS[model], OPTIMIZERS[optimizer]
    params = make()
    return train_step(apply, tx), (params, tx.init(params), jax.random.key(1)), batch(0)


def batch(number):
    return normal(100 + number, ROWS, WIDTH)


def values(tree):
    def plain(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x, np.float64)

    return [plain(x) for x in jax.tree.leaves(jc.onload(tree))]


def assert_close(got, want, tolerance=1e-5):
    for a, b in zip(values(got), values(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=1e-30))


def tiers(tree):
    return [jc.report(leaf) for leaf in jax.tree.leaves(tree)]
