import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcache import kv

HEADS, KV_HEADS, DIM = 6, 2, 8

MASKS = {
    "causal": (kv.masks.causal, lambda q: range(q + 1)),
    "sliding": (kv.masks.sliding(5), lambda q: range(max(q - 4, 0), q + 1)),
    "chunked": (kv.masks.chunked(7), lambda q: range(q // 7 * 7, q + 1)),
}


def inputs(batch, tokens, seed=0):
    rng = np.random.default_rng(seed)
    return [
        rng.standard_normal((batch, tokens, n, DIM), np.float32)
        for n in (HEADS, KV_HEADS, KV_HEADS)
    ]


def reference(q, k, v, positions, seen=MASKS["causal"][1], scale=DIM**-0.5, cap=None):
    """One query at a time, in float64."""
    out = np.zeros(q.shape)
    for b, t in zip(*np.nonzero(positions >= 0), strict=True):
        keys = np.isin(positions[b], seen(positions[b, t]))
        for h in range(HEADS):
            own = h // (HEADS // KV_HEADS)
            scores = k[b, keys, own].astype(float) @ q[b, t, h] * scale
            weights = np.exp(scores if cap is None else cap * np.tanh(scores / cap))
            out[b, t, h] = weights @ v[b, keys, own] / weights.sum()
    return out


def left_padded(tokens, *paddings):
    return np.maximum(np.arange(tokens) - np.array(paddings)[:, None], -1)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("tokens", [1, 19, 300, 530])
def test_without_a_cache(name, tokens):
    (q, k, v), positions = inputs(3, tokens), left_padded(tokens, 0, 4, tokens)
    out, layer = kv.attend(None, q, k, v, positions, MASKS[name][0])
    assert layer is None
    np.testing.assert_allclose(out, reference(q, k, v, positions, MASKS[name][1]), atol=1e-5)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2), (jnp.float16, 3e-3)]
)
@pytest.mark.parametrize(("widths", "slots"), [((7, 1, 1, 7, 1), 17), ((270, 1, 520, 1), 801)])
def test_chunks_through_a_cache_equal_the_whole(name, dtype, tolerance, widths, slots):
    (q, k, v), positions = inputs(2, sum(widths)), left_padded(sum(widths), 0, 8)
    q, k, v = (x.astype(dtype).astype(np.float32) for x in (q, k, v))
    layer = kv.Full().init(2, slots, KV_HEADS, DIM, dtype)
    attend, outs = jax.jit(kv.attend, static_argnames="mask", donate_argnums=0), []
    for chunk in zip(
        *(np.split(x, np.cumsum(widths[:-1]), 1) for x in (q, k, v, positions)), strict=True
    ):
        out, layer = attend(layer, *chunk, mask=MASKS[name][0])
        outs.append(out)
    expected = reference(q, k, v, positions, MASKS[name][1])
    np.testing.assert_allclose(np.concatenate(outs, 1), expected, atol=tolerance)


def test_scale_and_soft_cap():
    (q, k, v), positions = inputs(1, 9), left_padded(9, 0)
    out, _ = kv.attend(None, q, k, v, positions, scale=1.5, soft_cap=2.0)
    np.testing.assert_allclose(out, reference(q, k, v, positions, scale=1.5, cap=2.0), atol=1e-5)


@pytest.mark.parametrize("tokens", [9, 300, 530])
def test_gradients_match_jax_attention(tokens, exact_products):
    args, positions = inputs(1, tokens), left_padded(tokens, 0)
    ours = jax.grad(lambda a: jnp.sin(kv.attend(None, *a, positions)[0]).sum())(args)
    theirs = jax.grad(lambda a: jnp.sin(jax.nn.dot_product_attention(*a, is_causal=True)).sum())(
        args
    )
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_row_of_padding_has_finite_gradients():
    grads = jax.grad(lambda a: kv.attend(None, *a, left_padded(4, 4))[0].sum())(inputs(1, 4))
    assert not any(g.any() for g in grads)


@pytest.mark.parametrize("tokens", [1, 3])
def test_nan_in_empty_slots_is_never_seen(tokens):
    layer = kv.Full().init(1, 8, KV_HEADS, DIM, jnp.float32)
    layer = dataclasses.replace(layer, keys=layer.keys + jnp.nan, values=layer.values + jnp.nan)
    args, positions = inputs(1, tokens), left_padded(tokens, 0)
    np.testing.assert_allclose(
        kv.attend(layer, *args, positions)[0], reference(*args, positions), atol=1e-5
    )
    cached, plain = (
        jax.grad(lambda a, own=own: jnp.sin(kv.attend(own, *a, positions)[0]).sum())(args)
        for own in (layer, None)
    )
    for actual, expected in zip(cached, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_one_token_past_capacity():
    layer, positions = kv.Full().init(2, 4, KV_HEADS, DIM), left_padded(5, 1, 0)
    with pytest.raises(kv.CacheError, match=r"rows \[1\] .* 4 slots"):
        kv.attend(layer, *inputs(2, 5), positions)
    out, layer = jax.jit(kv.attend)(layer, *inputs(2, 5), positions)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()
    assert layer.positions.tolist() == [[0, 1, 2, 3]] * 2
    with pytest.raises(kv.CacheError, match=r"cache\['top'\]"):
        kv.check({"top": layer})


def test_mismatched_shapes_are_refused():
    (q, k, v), positions = inputs(1, 3), left_padded(3, 0)
    with pytest.raises(ValueError, match="attend takes"):
        kv.attend(None, q, k, v, positions[0])
    with pytest.raises(ValueError, match="do not suit a cache of batch=2"):
        kv.attend(kv.Full().init(2, 4, KV_HEADS, DIM), q, k, v, positions)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a workaround for CPU")
def test_a_16_bit_cache_is_updated_in_place():
    def scratch(fn, state, *args):
        compiled = jax.jit(fn, donate_argnums=0).lower(state, *args).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    layer = kv.Full().init(2, 16384, KV_HEADS, DIM)
    assert scratch(kv.attend, layer, *inputs(2, 1), left_padded(1, 0, 0)) < layer.keys.nbytes / 2
    # `Plain.as_bits` can go when the oldest jax passes without it.
    if jax.__version_info__ < (0, 11):
        plain = jnp.zeros((64, 16384), jnp.bfloat16)
        assert scratch(lambda x, i: x.at[i].set(1), plain, jnp.arange(2)) > plain.nbytes


@pytest.mark.parametrize("first", [2, 600])
def test_a_row_that_starts_within_a_text_does_not_see_the_next(first):
    args, positions = inputs(1, first + 9), np.r_[5 : 5 + first, :9][None]
    out, _ = kv.attend(None, *args, positions)
    for part in slice(first), slice(first, None):
        expected = reference(*(x[:, part] for x in (*args, positions)))
        np.testing.assert_allclose(out[:, part], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("axis", "tokens", "slots"),
    [("Explicit", 530, 0), ("Manual", 530, 0), ("Manual", 9, 600), ("Auto", 9, 600)],
)
def test_rows_on_a_mesh(axis, tokens, slots):
    args = *inputs(2, tokens), left_padded(tokens, 0, 4)
    layer = kv.Full().init(2, slots, KV_HEADS, DIM, jnp.float32) if slots else None
    kind, rows = jax.sharding.AxisType["Auto" if axis == "Auto" else "Explicit"], jax.P("rows")
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])):
        attend = jax.shard_map(kv.attend, out_specs=rows) if axis == "Manual" else kv.attend
        out, _ = jax.jit(attend)(*jax.device_put((layer, *args), rows))
    assert out.sharding.spec[0] == "rows"
    np.testing.assert_allclose(out, reference(*args), atol=1e-5)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.tri(3, dtype=bool), "function of positions"),
        (lambda q, k: -1e9 * (k > q), "not a number"),
    ],
)
def test_masks_in_other_libraries_forms_are_refused(mask, message):
    with pytest.raises(TypeError, match=message):
        kv.attend(None, *inputs(1, 3), left_padded(3, 0), mask)
