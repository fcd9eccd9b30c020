"""The ways in which one layer is written, and those that must be refused."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.nn import dot_product_attention, softmax

import jaxcache as jc
from jaxcache import kv
from jaxcache.transforms import PIPELINE, STAGES, DeployError, Module, deploy, run
from jaxcache.transforms.module import whole
from tests.transforms import plain_models as models

PARAMS = models.random(0, table=(48, 32), q=(32, 4, 8), k=(32, 2, 8), v=(32, 2, 8))

EARLY = [x for x in PIPELINE if x.stage in STAGES[:3]]


def around(mix):
    """`mix(q, k, v, positions)` has four heads of queries, and two of keys."""

    def apply(w, tokens, positions):
        x = w["table"][tokens]
        q, k, v = (jnp.einsum("btd,dhk->bthk", x, w[name]) for name in "qkv")
        return mix(q, k, v, positions).reshape(x.shape) @ w["table"].T

    return apply


def weighing(weigh):
    """`weigh(scores, query, key)` gives the weights."""

    def mix(q, k, v, positions):
        scores = jnp.einsum("bthd,bshd->bhts", q, k.repeat(2, 2))
        weights = weigh(scores, positions[:, None, :, None], positions[:, None, None])
        return jnp.einsum("bhts,bshd->bthd", weights, v.repeat(2, 2))

    return mix


def masked(mask):
    return weighing(lambda s, i, j: softmax(jnp.where(mask(i, j), s / 3, -1e9)))


def merged_axes(q, k, v, positions):
    rows, length = positions.shape
    q, k, v = (
        x.swapaxes(1, 2) for x in (q * 0.4, jnp.tile(k, (1, 1, 2, 1)), jnp.tile(v, (1, 1, 2, 1)))
    )
    q, k, v = (x.reshape(rows * 4, length, 8) for x in (q, k, v))
    weights = softmax(q @ k.mT + jnp.triu(jnp.full((length, length), -jnp.inf), 1))
    return (weights @ v).reshape(rows, 4, length, 8).swapaxes(1, 2)


def groups_among_the_tokens(q, k, v, positions):
    rows, length = positions.shape
    q = q.reshape(rows, length, 2, 2, 8).transpose(0, 2, 3, 1, 4).reshape(rows, 2, -1, 8)
    scores = (q @ (k * 0.2).transpose(0, 2, 3, 1)).reshape(rows, 4, length, length)
    weights = softmax(jnp.where(np.tri(length, dtype=bool), scores, -1e30))
    out = weights.reshape(rows, 2, -1, length) @ v.swapaxes(1, 2)
    return out.reshape(rows, 4, length, 8).swapaxes(1, 2)


def keys_first(q, k, v, positions):
    scores = jnp.einsum("bsnd,btgnd->stgbn", k, q.reshape(*q.shape[:2], 2, 2, 8))
    steps = jnp.arange(len(scores))
    scores = scores * 0.3 - 1e9 * (steps[:, None] > steps)[..., None, None, None]
    weights = jnp.exp(scores - jax.nn.logsumexp(scores, axis=0))
    return jnp.einsum("bsnd,stgbn->btgnd", v, weights)


def packed(scores, query, key):
    positions = key[:, 0, 0]
    numbers = jnp.cumsum(jnp.diff(positions, prepend=-1) != 1, axis=1)
    is_same = numbers[:, None, :, None] == numbers[:, None, None]
    return softmax(scores / 3, where=is_same & (key <= query))


def windowed_only_when_long(q, k, v, positions):
    window = (5, 0) if q.shape[1] > 6 else None
    return dot_product_attention(q, k, v, is_causal=True, local_window_size=window)


def shifted(q, k, v, positions):
    padded, length = jnp.pad(q, ((0, 0), (2, 0), (0, 0), (0, 0))), q.shape[1]
    before = jnp.concatenate([jnp.zeros_like(q[:, :1]), q[:, :-1]], axis=1)
    return sum((i + 1) * padded[:, i : i + length] for i in range(3)) + before * q


def two_carries(q, k, v, positions):
    def row(x):
        def step(carry, token):
            total, count = carry[0] + token[0] * token[1], carry[1] + 1
            return (total, count), total / count

        return lax.scan(step, (jnp.ones((4, 8)), 0), (x, jnp.cos(jnp.arange(len(x)))))[1]

    return jax.vmap(row)(q)


def shared_decay(q, k, v, positions):
    def join(a, b):
        return a[0] + b[0], jnp.exp(b[0]) * a[1] + b[1]

    rates = jnp.full(q.shape[1:], -0.1 + 0.3j)
    return jax.vmap(lambda x: lax.associative_scan(join, (rates, x + 0j))[1].real)(q)


def experts(q, k, v, positions):
    x = q.reshape(-1, 4, 8)
    gates, chosen = lax.top_k(softmax(k.reshape(-1, 16)[:, :4]), 2)
    mixed = (jnp.take_along_axis(x, chosen[..., None], 1) * gates[..., None]).sum(1)
    return x.at[:, 0].set(mixed) * jnp.sin(np.arange(q.shape[1]))[None].repeat(len(q), 0).reshape(
        -1, 1, 1
    )


def by_own_indices(q, k, v, positions):
    rows, length = positions.shape
    gates, chosen = lax.top_k(k.reshape(-1, 16)[:, :4], 2)
    gates = jnp.zeros((rows * length, 4)).at[jnp.arange(rows * length)[:, None], chosen].set(gates)
    picked = q[jnp.arange(rows)[:, None], jnp.arange(length), v[..., 0, :4].argmax(-1)]
    waves = jnp.cos(jnp.arange(length) / 3)[positions] + jnp.sin(positions[0])
    return q * gates.reshape(rows, length, 4, 1) + (picked * waves[..., None])[:, :, None]


def rare_operations(q, k, v, positions):
    jax.debug.print("{}", q.mean())
    x = q.reshape(*q.shape[:2], 2, 4, 4)
    x = lax.broadcast_in_dim(x, x.shape, (0, 1, 2, 4, 3))
    x = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), x.dtype)
    return jnp.fft.fft(x).real * jnp.ones(x.shape, jnp.bfloat16) + jnp.log2(
        jnp.ones(x.shape) + x * x
    )


HEAD_SCALES = np.array([0.1, 0.2, 0.3, -0.4])[:, None, None]
FORMS = {
    "jax.nn": (lambda q, k, v, _: dot_product_attention(q, k, v, is_causal=True), 64),
    "merged axes": (merged_axes, 64),
    "groups among the tokens": (groups_among_the_tokens, 64),
    "keys first": (keys_first, 64),
    "capped": (weighing(lambda s, i, j: softmax(2 * jnp.tanh(s / 5), where=j <= i)), 64),
    "a scale for each head": (weighing(lambda s, i, j: softmax(s * HEAD_SCALES, where=j <= i)), 64),
    "packed": (weighing(packed), 64),
    "chunked": (masked(lambda i, j: (j <= i) & (i // 6 == j // 6)), 6),
    "itself alone": (masked(lambda i, j: i == j), 1),
    "windowed only when long": (windowed_only_when_long, 6),
    "shifted": (shifted, 2),
    "two carries": (two_carries, 1),
    "shared decay": (shared_decay, 1),
    "experts": (experts, 0),
    "by own indices": (by_own_indices, 0),
    "rare operations": (rare_operations, 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_cached(form):
    mix, capacity = FORMS[form]
    model = deploy(around(mix), PARAMS, check=False)
    models.assert_cached(model, functools.partial(around(mix), PARAMS))
    cache = jax.eval_shape(lambda: model.init_cache(1, 64))
    assert cache.capacity == capacity
    assert all(layer.sizes == (2, 8, 8) for layer in cache if hasattr(layer, "sizes"))


def test_heads_that_are_scaled_differently_are_not_stored_as_one():
    def mix(q, k, v, positions):
        k, v = jnp.concatenate([k * 2, -k], axis=2), jnp.tile(v, (1, 1, 2, 1))
        return dot_product_attention(q, k, v, is_causal=True)

    model = deploy(around(mix), PARAMS, check=False)
    models.assert_cached(model, functools.partial(around(mix), PARAMS), length=4)


def with_a_table(rows, look_up, attend):
    def mix(q, k, v, positions):
        q += look_up(jnp.linspace(0, 1, rows), positions)[..., None, None]
        return attend(q, k, v, positions)

    return around(mix)


def first_rows(table, positions):
    return table[: positions.shape[1]]


def made_by_numpy(table, positions):
    return first_rows(table, positions) + np.arange(positions.shape[1])


@pytest.mark.parametrize(
    ("rows", "look_up", "length"),
    [(20, jnp.take, 20), (47, first_rows, 47), (6, first_rows, 6), (16, made_by_numpy, 13)],
)
def test_the_length_ends_with_a_table_of_positions(rows, look_up, length):
    apply = with_a_table(rows, look_up, lambda q, *_: q)
    assert run(Module(whole, PARAMS, {"model": apply}), EARLY)[0].max_length == length


def test_a_window_that_is_nearly_as_long_as_the_table_is_found():
    apply = with_a_table(16, first_rows, masked(lambda i, j: (j <= i) & (i - j < 14)))
    models.assert_cached(deploy(apply, PARAMS, check=False), functools.partial(apply, PARAMS), 16)


@pytest.mark.parametrize("window", [33, 4096, 100_000])
def test_a_window_far_beyond_any_example_is_found(window):
    model = deploy(around(masked(lambda i, j: (j <= i) & (i - j < window))), PARAMS, check=False)
    assert jax.eval_shape(lambda: model.init_cache(1, 1 << 17)).capacity == window


def looping(q, k, v, positions):
    return jnp.stack([q[:, t] * 2 for t in range(q.shape[1])], axis=1)


def backwards(q, k, v, positions):
    return lax.scan(lambda a, x: (a + x, a), q[:, 0] * 0, q.swapaxes(0, 1), reverse=True)[1]


def with_a_sink(scores, query, key):
    weights = jnp.exp(scores / 9) * (key <= query)
    return weights / (1 + weights.sum(-1, keepdims=True))


REFUSED = {
    "sees later tokens": lambda q, k, v, _: dot_product_attention(q, k, v),
    "`cumsum` works across the tokens": lambda q, k, v, _: jnp.cumsum(q, axis=1),
    "`reduce_sum` works across the tokens": lambda q, k, v, _: q - q.mean(1, keepdims=True),
    "`reduce_max` works across the rows": lambda q, k, v, _: q - q.max(0),
    "`gather` works": lambda q, k, v, at: q[jnp.arange(len(q))[:, None], at // 2],
    "`iota` works across the rows": lambda q, k, v, _: q[jnp.arange(len(q))[::-1]],
    "`rev` works": lambda q, k, v, _: q[:, ::-1],
    "`slice` works": lambda q, k, v, _: jnp.roll(q, 1, axis=1),
    "`pad` works": lambda q, k, v, _: jnp.pad(q, ((0, 0), (0, 1), (0, 0), (0, 0)))[:, 1:],
    "`reshape` works": lambda q, k, v, _: q.reshape(len(q), 32, -1).mT,
    "`sort` works": lambda q, k, v, _: jnp.sort(q, axis=1),
    "`random_bits` works": lambda q, k, v, _: q * jax.random.normal(jax.random.key(0), q.shape),
    "dropout": weighing(lambda s, i, j: nnx.Dropout(0.1)(s, rngs=nnx.Rngs(0))),
    "be linear": weighing(lambda s, i, j: s * (j <= i)),
    "Python loop": looping,
    "works across the tokens": backwards,
    "later tokens": masked(lambda i, j: (j <= i) | (j < 3)),
    "not causal, sliding or chunked": masked(lambda i, j: (j <= i) & ((i - j < 900) | (j < 4))),
    "or chunked": masked(lambda i, j: (j <= i) & ((i - j) % 2 == 0)),
    "add a bias": weighing(lambda s, i, j: softmax(s + 0.01 * (j - i), where=j <= i)),
    "no plain softmax": weighing(with_a_sink),
    "plain softmax": weighing(lambda s, i, j: softmax(s.clip(-30, 30), where=j <= i)),
    "more than the positions": lambda q, k, v, _: dot_product_attention(
        q, k, v, mask=k[:, None, None, :, 0, 0] > -9, is_causal=True
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_mixes_tokens_otherwise_is_refused_with_its_line(cause):
    with pytest.raises(DeployError, match=rf"{cause}.* at .*test_forms\.py:\d+"):
        deploy(around(REFUSED[cause]), PARAMS, check=False)


def test_loops_over_blocks_of_tokens_are_refused_and_not_unrolled():
    with pytest.raises(DeployError, match=r"works across"):
        deploy(around(lambda *args: kv.attend(None, *args)[0]), PARAMS)


def test_the_line_is_that_of_the_call_at_fault():
    def mix(q, k, v, positions):
        jnp.cumsum(q, axis=1)
        return jnp.cumsum(q * 2, axis=1)

    with pytest.raises(DeployError, match=rf"\.py:{inspect.getsourcelines(mix)[1] + 2}:"):
        deploy(around(mix), PARAMS)


def test_the_check_finds_a_length_that_is_used_as_a_number():
    with pytest.raises(DeployError, match="differ from the original's"):
        deploy(around(lambda q, k, v, at: q * (at / q.shape[1])[..., None, None]), PARAMS)


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (lambda tokens: jnp.cumsum(tokens == 3, axis=1), "`cumsum` works across"),
        (lambda tokens: jnp.arange(tokens.shape[1]), "use `positions`"),
        (lambda tokens: np.arange(tokens.shape[1]), "use `positions`"),
    ],
)
def test_a_host_may_not_mix_tokens_either(number, cause):
    def host(w, graphs, tokens, positions):
        return graphs["head"](w, w["table"][tokens + number(tokens)])

    with pytest.raises(DeployError, match=cause):
        deploy(Module(host, PARAMS, {"head": lambda w, x: x @ w["table"].T}))


def test_a_text_longer_than_the_model_takes_is_refused():
    def mix(q, k, v, positions):
        assert q.shape[1] <= 16
        return q

    model = deploy(around(mix), PARAMS, check=False)
    with pytest.raises(ValueError, match="max_length is 16"):
        jc.generate(model, [[1] * 10], 8)
    positions = np.array([[15], [16]])
    logits, _ = model.step(model.params, kv.Layers(), positions, positions)
    assert np.isnan(logits).any(axis=(1, 2)).tolist() == [False, True]
