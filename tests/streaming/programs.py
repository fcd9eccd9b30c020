"""Functions of `(weights, x)` that use their weights in every way that a jaxpr can."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, DEPTH = 64, 7
MATRIX_BYTES = WIDTH * WIDTH * 4


def normal(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(values / np.float32(shape[-1]) ** 0.5)


def layers():
    return [{"w": normal(i, WIDTH, WIDTH), "b": normal(100 + i, WIDTH)} for i in range(DEPTH)]


def stacked():
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers())


def batch():
    return normal(99, 2, WIDTH)


def dense(p, x):
    return x + jnp.tanh(x @ p["w"] + p["b"])


def unrolled(weights, x, layer=dense):
    for p in weights:
        x = layer(p, x)
    return x


def out_of_order(weights, x):
    return unrolled([weights[i] for i in (5, 0, 5, 3, 6, 6, 1, 0)], x)


def nested_jit(weights, x):
    return jax.jit(lambda ws, x: unrolled(ws, x, jax.jit(dense)))(weights, x)


def custom_jvp(weights, x):
    whole = jax.custom_jvp(lambda ws, x: unrolled(ws, x))
    whole.defjvp(lambda primals, tangents: (whole(*primals), tangents[1]))
    return whole(weights, x)


def custom_vjp(weights, x):
    whole = jax.custom_vjp(lambda ws, x: unrolled(ws, x))
    whole.defvjp(lambda ws, x: (whole(ws, x), ws), lambda ws, g: (ws, g))
    return whole(weights, x)


def remat(weights, x):
    return jax.checkpoint(lambda ws, x: unrolled(ws, x, jax.checkpoint(dense)))(weights, x)


def cast_first(weights, x):
    halved = jax.tree.map(lambda w: (w * 0.5).astype(jnp.float16).astype(w.dtype).T, weights)
    return unrolled(halved, x)


def scan(weights, x):
    return lax.scan(lambda x, p: (dense(p, x), x.sum()), x, weights)


def scan_backwards(weights, x):
    def step(x, rows):
        p, gain = rows
        return dense(p, dense(p, x) * gain), x[0]

    return lax.scan(step, x, (weights, jnp.linspace(0.5, 1, DEPTH)), reverse=True)


def scan_in_scan(weights, x):
    return lax.scan(lambda x, _: scan(weights, x), x, length=3)


def scan_over_groups(weights, x):
    return lax.scan(lambda x, group: scan(group, x), x, weights)


def grouped():
    return jax.tree.map(lambda w: w[:6].reshape(2, 3, *w.shape[1:]), stacked())


def indexed(weights, x):
    return unrolled([jax.tree.map(lambda w, i=i: w[i], weights) for i in (2, 0, 6, 2)], x)


def fori(weights, x):
    return lax.fori_loop(0, DEPTH, lambda i, x: dense(jax.tree.map(lambda w: w[i], weights), x), x)


def while_loop(weights, x):
    def go_on(state):
        return (state[0] < 3) & (dense(weights[0], state[1]).sum() < 1e9)

    return lax.while_loop(go_on, lambda s: (s[0] + 1, unrolled(weights, s[1])), (0, x))


def weights_in_carry(weights, x):
    def step(state):
        return state[0] + 1, state[1], unrolled(state[1], state[2])

    return lax.while_loop(lambda state: state[0] < 2, step, (0, weights, x))[2]


def cond(weights, x):
    def choose(x):
        return lax.cond(
            x[0, 0] > 0, lambda: unrolled(weights[:4], x), lambda: unrolled(weights[3:], x)
        )

    return choose(x), choose(-x)


def switch_in_scan(weights, x):
    branches = [lambda x, p=p: dense(p, x) for p in weights]
    return lax.scan(lambda x, i: (lax.switch(i, branches, x), None), x, jnp.array([6, 0, 9, 3]))[0]


def table():
    return normal(7, 7 * WIDTH, WIDTH)


def lookup(weights, x):
    ids = (x[:, :3] * 2000).astype(jnp.int32)  # negative ones too
    wild = ids + jnp.array([0, 10_000, -10_000])
    return (
        weights[ids % len(weights)],
        jnp.take(weights, wild, axis=0, fill_value=7),
        jnp.take(weights, wild, axis=0, mode="clip"),
        weights[ids[0] % len(weights)][:, 3:9],
        lax.dynamic_slice(weights, (wild[0, 1], 2), (3, 5)),
        weights[10:20:3, ::2],
    )


def awkward_outputs(weights, x):
    y = unrolled(weights, x)
    return {"twice": (y, y), "argument": x, "weight": weights[0]["b"], "literal": 3.0, "none": None}


PROGRAMS = {
    **dict.fromkeys(
        (unrolled, out_of_order, nested_jit, custom_jvp, custom_vjp, remat, cast_first), layers
    ),
    **dict.fromkeys((while_loop, weights_in_carry, cond, switch_in_scan, awkward_outputs), layers),
    **dict.fromkeys((scan, scan_backwards, scan_in_scan, indexed, fori), stacked),
    scan_over_groups: grouped,
    lookup: table,
}
