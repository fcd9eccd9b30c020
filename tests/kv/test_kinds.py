"""Every kind of cache, driven through the same random steps beside plain NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache import kv
from jaxcache.kv.kinds import innermost

BATCH, HEADS, KV_HEADS, DIM, LENGTH, SPARE = 3, 4, 2, 8, 96, 3

MASKS = {
    kv.Sliding: (kv.masks.sliding(5), lambda q: max(q - 4, 0)),
    kv.Chunked: (kv.masks.chunked(6), lambda q: q // 6 * 6),
}
PLAIN = [kv.Full(), kv.Sliding(5, SPARE), kv.Chunked(6, SPARE), kv.Growing(4), kv.Paged(4)]
KINDS = [
    *PLAIN,
    *(kv.Quantized(kind, bits) for kind, bits in zip(PLAIN, itertools.cycle([8, 4]))),
    kv.Quantized(kv.Paged(3, pages=320), 4),
    kv.Latent(6),
    kv.Latent(6, kv.Quantized(kv.Paged(4))),
]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def mask_of(kind):
    return MASKS.get(type(innermost(kind)), (kv.masks.causal, lambda q: 0))


def random_tokens(rng, kind, width, batch=BATCH):
    is_latent = isinstance(kind, kv.Latent)
    dims = (6 + DIM, DIM, 6) if is_latent else (DIM,) * 3
    shapes = zip((HEADS, KV_HEADS, KV_HEADS), dims, strict=True)
    return [rng.standard_normal((batch, width, *shape), np.float32) for shape in shapes]


def attend(kind, layer, q, k, v, positions):
    return kv.attend(
        layer, q, k, v, positions, mask_of(kind)[0], latent=isinstance(kind, kv.Latent)
    )


def by_hand(kind, q, history):
    """The output for the last token of `history`, a list of keys and values."""
    k, v = map(np.array, zip(*history[mask_of(kind)[1](len(history) - 1) :], strict=True))
    k = np.concatenate([v, k], -1) if isinstance(kind, kv.Latent) else k
    k, v = (np.repeat(x.astype(float), HEADS // KV_HEADS, 1) for x in (k, v))
    weights = np.exp(np.einsum("hd,shd->hs", q, k) / np.sqrt(q.shape[-1]))
    return np.einsum("hs,shd->hd", weights / weights.sum(-1, keepdims=True), v)


def next_positions(rng, lengths, width):
    """Each row gets some tokens or none, with its padding anywhere."""
    is_real = rng.random((len(lengths), width)) < rng.choice([0, 0.6, 1, 1], (len(lengths), 1))
    return np.where(is_real, np.cumsum(is_real, 1) - 1 + np.array(lengths)[:, None], -1)


def drive(rng, cache, advance, transform, steps):
    """`advance(cache, histories, positions)` runs a step, checks it, and extends the histories."""
    crop, reorder, reset = map(transform, (kv.crop, kv.reorder, kv.reset))
    histories, tops = [[] for _ in range(BATCH)], np.zeros(BATCH, int)
    for action in [
        "wide",
        *rng.choice(["wide", "one", "one", "crop", "reorder", "reset"], steps),
        "one",
    ]:
        lengths = np.array(list(map(len, histories)))
        tops = np.maximum(tops, lengths)
        if action == "crop":
            lengths = rng.integers(np.minimum(np.maximum(tops - SPARE, 0), lengths), lengths + 1)
            cache, histories = (
                crop(cache, lengths),
                [h[:n] for h, n in zip(histories, lengths, strict=True)],
            )
        elif action == "reorder":
            rows = rng.integers(0, BATCH, BATCH)
            cache, histories, tops = (
                reorder(cache, rows),
                [histories[i][:] for i in rows],
                tops[rows],
            )
        elif action == "reset":
            row = rng.integers(BATCH)
            cache, histories[row], tops[row] = reset(cache, np.array([row])), [], 0
        else:
            positions = next_positions(rng, lengths, 11 if action == "wide" else 1)
            cache = advance(kv.reserve(cache, (positions >= 0).sum(1)), histories, positions)
    kv.check(cache)


def counting(traces):
    @functools.cache
    def transform(fn):
        def counted(*args):
            traces.append((fn, *(x.shape for x in jax.tree.leaves(args))))
            return fn(*args)

        return jax.jit(counted)

    return transform


@each_kind
@pytest.mark.parametrize("jitted", [True, False])
def test_random_steps_equal_uncached_attention(kind, jitted):
    traces = []
    transform = counting(traces) if jitted else lambda fn: fn
    run = transform(lambda *args: attend(kind, *args))

    def advance(layer, histories, positions):
        q, k, v = random_tokens(rng, kind, positions.shape[1])
        out, layer = run(layer, q, k, v, positions)
        k, v = (np.asarray(as_stored(layer.codec, x)) for x in (k, v))
        want = np.zeros(out.shape)
        for b, t in zip(*np.nonzero(positions >= 0), strict=True):
            histories[b].append((k[b, t], v[b, t]))
            want[b, t] = by_hand(kind, q[b, t], histories[b])
        np.testing.assert_allclose(out, want, atol=2e-5)
        return layer

    for seed in range(6 if jitted else 1):
        rng = np.random.default_rng(seed)
        empty = kind.init(BATCH, LENGTH, KV_HEADS, DIM, jnp.float32)
        drive(rng, empty, advance, transform, 25 if jitted else 5)
    assert len(traces) == len(set(traces))


@jax.jit(static_argnums=0)
def as_stored(codec, x):
    """What quantizing leaves of `x`. `test_quantized.py` holds that to its bounds."""
    return codec.rotate(codec.decode(codec.encode(x)))


@pytest.mark.parametrize("jitted", [True, False])
def test_random_steps_of_a_convolution_and_a_recurrence(jitted):
    traces, weight = [], np.random.default_rng(0).standard_normal((DIM, 4), np.float32)
    transform = counting(traces) if jitted else lambda fn: fn

    @transform
    def run(cache, x, positions):
        y, inputs = kv.convolve(cache[0], x, weight, step := kv.step(positions, cache))
        decay = lambda total, y: (total / 2 + y,) * 2  # noqa: E731
        y, states = kv.recur(cache[1], decay, jnp.ones((BATCH, DIM)), y, step)
        return y, (inputs, states)

    def advance(cache, histories, positions):
        x = rng.standard_normal((*positions.shape, DIM), np.float32)
        (out, cache), want = run(cache, x, positions), np.zeros(x.shape)
        for b, t in zip(*np.nonzero(positions >= 0), strict=True):
            histories[b].append(x[b, t])
            line, want[b, t] = np.pad(histories[b], ((3, 0), (0, 0))), 1
            for i in range(len(histories[b])):
                want[b, t] = want[b, t] / 2 + (line[i : i + 4].T * weight).sum(1)
        np.testing.assert_allclose(out, want, atol=2e-5)
        return cache

    for seed in range(6 if jitted else 1):
        rng = np.random.default_rng(seed)
        empty = kv.Convolution(4, SPARE).init(BATCH, DIM), kv.Recurrent(SPARE).init(BATCH, (DIM,))
        drive(rng, empty, advance, transform, 25 if jitted else 8)
    assert len(traces) == len(set(traces))


def filled(kind, tokens, batch=BATCH, length=LENGTH):
    layer = kv.reserve(kind.init(batch, length, KV_HEADS, DIM, jnp.float32), tokens)
    positions = np.tile(np.arange(tokens), (batch, 1))
    given = random_tokens(np.random.default_rng(0), kind, tokens, batch)
    return jax.jit(attend, static_argnums=0)(kind, layer, *given, positions)[1]


def one_more(kind, layer, run=None):
    layer, batch = kv.reserve(layer, 1), len(layer.lengths)
    token = [np.repeat(x, batch, 0) for x in random_tokens(np.random.default_rng(1), kind, 1, 1)]
    positions = np.asarray(layer.lengths)[:, None]
    return (run or jax.jit(attend, static_argnums=0))(kind, layer, *token, positions)


@each_kind
def test_rows_are_selected_and_repeated_on_the_device_and_the_host(kind):
    layer = filled(kind, 10)
    want = one_more(kind, layer)[0]
    streamed = jc.stream(attend, static_argnums=0, donate_argnums=1)
    for cache, run in (layer, None), (jc.offload(layer), streamed):
        chosen = kv.crop(kv.repeat(kv.select(cache, [True, False, True]), 3), 50)
        out, after = one_more(kind, kv.select(chosen, [0, 1, 5]), run)
        np.testing.assert_allclose(out, want[np.array([0, 0, 2])], atol=1e-6)
        assert (jc.report(after).device_bytes == 0) == (run is streamed)
    np.testing.assert_allclose(
        one_more(kind, after, streamed)[0][2],
        one_more(kind, one_more(kind, layer)[1])[0][2],
        atol=1e-6,
    )


@each_kind
def test_nan_in_empty_slots_reaches_no_output_or_gradient(kind):
    layer = kv.reserve(kind.init(BATCH, LENGTH, KV_HEADS, DIM, jnp.float32), 3)
    nan = {"float32": np.nan, "uint16": 0x7FC0, "uint8": 0}
    layer = layer.with_entries(lambda x: jnp.full_like(x, nan[x.dtype.name]))
    q, k, v = random_tokens(np.random.default_rng(0), kind, 3)
    positions = np.array([[0, 1, 2], [-1, 0, 1], [-1, -1, -1]])
    total = jax.value_and_grad(lambda q: attend(kind, layer, q, k, v, positions)[0].sum())
    assert all(np.isfinite(x).all() for x in jax.jit(total)(q))
    assert np.isfinite(jax.jit(attend, static_argnums=0)(kind, layer, q, k, v, positions)[0]).all()


@each_kind
def test_one_artifact_serves_any_count_of_tokens_and_lowers_for_tpu(kind):
    layer, rng = (
        kv.reserve(kind.init(BATCH, 512, KV_HEADS, DIM, jnp.bfloat16), 310),
        np.random.default_rng(0),
    )
    leaves, treedef = jax.tree.flatten(layer)

    @jax.jit
    def step(leaves, *args):
        out, layer = attend(kind, treedef.unflatten(leaves), *args)
        return out, jax.tree.leaves(layer)

    example = *random_tokens(rng, kind, 2), np.zeros((BATCH, 2), np.int32)
    specs = jax.export.symbolic_args_specs(example, "_, tokens, ...")
    platforms = ["cpu", "cuda", "tpu"]
    exported = jax.export.export(step, platforms=platforms)(leaves, *specs)
    for start, count in (0, 300), (300, 1):
        positions = np.tile(np.arange(start, start + count, dtype=np.int32), (BATCH, 1))
        args = *random_tokens(rng, kind, count), positions
        want = step(leaves, *args)[0]
        out, leaves = exported.call(leaves, *args)
        np.testing.assert_allclose(out, want, atol=3e-2)
    assert step.trace(leaves, *args).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        (kv.Full(), (1000, True, False)),
        (kv.Sliding(16, spare=2), (18, True, True)),
        (kv.Sliding(4096), (1000, True, True)),
        (kv.Quantized(kv.Chunked(16)), (16, True, True)),
        (kv.Growing(), (128, False, False)),
        (kv.Paged(16), (1008, True, False)),
        (kv.Paged(16, pages=3), (48, True, False)),
    ],
)
def test_layers_and_caches_tell_what_they_are(kind, facts):
    layer = kind.init(2, 1000, 1, 8)
    cache = kv.Layers([(layer, kv.Cross().init(2, 1500, 1, 8)), kv.Recurrent().init(2, (3,))])
    for told in layer, cache, jax.jit(lambda x: x)(cache), jc.offload(cache):
        assert (told.capacity, told.is_static, told.is_sliding) == facts
    assert (kv.capacity({"a": cache}), kv.is_static([cache]), kv.is_sliding(layer)) == facts


def test_a_growing_layer_doubles():
    layer = filled(kv.Growing(8), 8)
    assert [kv.reserve(layer, n).capacity for n in (0, 1, 8, 9, 200)] == [8, 16, 16, 32, 256]


def at(*positions):
    tokens = random_tokens(np.random.default_rng(0), None, 1, len(positions))
    return *tokens, np.array(positions)[:, None]


@pytest.mark.parametrize(
    ("kind", "length", "positions", "message"),
    [
        (kv.Growing(8), 96, (7, 8), "past its 8 slots"),
        (kv.Quantized(), 8, (7, 8), "past its 8 slots"),
        (kv.Paged(4), 8, (7, 8), "past its 8 slots"),
        (kv.Paged(4), 96, (7, 8), "no page"),
        (kv.Paged(16), 96, (8, 9), "do not follow"),
        (kv.Sliding(5), 96, (8, 1), "do not follow"),
    ],
)
def test_a_fault_raises_or_spoils_only_its_row(kind, length, positions, message):
    layer = filled(kind, 8, 2, length)
    with pytest.raises(kv.CacheError, match=rf"rows \[1\] .*{message}"):
        attend(kind, layer, *at(*positions))
    out, layer = jax.jit(attend, static_argnums=0)(kind, layer, *at(*positions))
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()
    with pytest.raises(kv.CacheError, match=message):
        kv.check(kv.reorder(layer, [1, 0]))
    kv.check(kv.reset(layer, [1]))


@pytest.mark.parametrize("mask", [kv.masks.causal, kv.masks.sliding(6), kv.masks.prefix(2)])
def test_a_ring_refuses_a_mask_that_sees_further(mask):
    with pytest.raises(kv.CacheError, match="sees further than the 5 keys"):
        jax.jit(kv.attend)(kv.Sliding(5).init(1, 96, KV_HEADS, DIM), *at(0), mask)


@pytest.mark.parametrize("mask", [lambda q, k: q - k < 6, lambda q, k: (q == k) | (k == 2)])
def test_a_ring_notices_when_any_other_mask_sees_a_lost_key(mask):
    kv.attend(filled(kv.Sliding(5), 4, 1), *at(4), mask)
    with pytest.raises(kv.CacheError, match="no longer hold"):
        kv.attend(filled(kv.Sliding(5), 9, 1), *at(9), mask)


def test_rollback_reaches_as_far_as_the_spare_slots():
    ones, positions = np.ones((1, 20, 1), np.float32), np.arange(20)[None]
    layers = [
        filled(kv.Sliding(5, spare=2), 20),
        filled(kv.Chunked(6), 20),
        kv.convolve(kv.Convolution(3, spare=2).init(1, 1), ones, np.ones((1, 3)), positions)[1],
    ]
    for layer in layers:
        kv.check([kv.crop(layer, 18), kv.crop(layer, 0)])
        for cropped in layer, kv.crop(layer, -1):
            with pytest.raises(kv.CacheError, match="more `spare`"):
                kv.crop(cropped, 17)
        with pytest.raises(kv.CacheError, match="more `spare`"):
            kv.check(jax.jit(kv.crop)(layer, 17))
    kv.crop(filled(kv.Sliding(5), 5), 1)  # nothing has been overwritten yet


def test_pages_are_shared_freed_and_run_out():
    kind = kv.Paged(4, pages=7)
    shared = kv.repeat(filled(kind, 10, 1), 3)
    assert len(np.unique(shared.table[shared.table >= 0])) == 2 + 3
    with pytest.raises(kv.CacheError, match="has 7 pages, and needs 1 more"):
        kv.reserve(shared, 3)
    assert (kv.reserve(kv.reset(shared, [0]), np.array([0, 3, 3])).table >= 0).sum(1).tolist() == [
        0,
        4,
        4,
    ]
    with pytest.raises(kv.CacheError, match="no page"):
        kv.repeat(shared, 2)
    with pytest.raises(kv.CacheError, match=r"rows \[0\] .* do not follow"):
        attend(kind, shared, *at(2, 10, 10))  # into a page that the others read


def test_many_paged_rows_of_unlike_lengths():
    rng, lengths = np.random.default_rng(0), np.random.default_rng(1).integers(0, 600, 16)
    positions = np.where(np.arange(600) < lengths[:, None], np.arange(600), -1)
    given, outs = random_tokens(rng, None, 600, 16), []
    for kind in kv.Paged(16), kv.Full():
        layer = kv.reserve(kind.init(16, 1024, KV_HEADS, DIM, jnp.float32), lengths)
        out, layer = jax.jit(kv.attend)(layer, *given, positions)
        outs.append(np.concatenate([out, one_more(kind, layer)[0]], 1))
    np.testing.assert_allclose(*outs, atol=1e-5)


@pytest.mark.parametrize("kind", [kv.Cross(), kv.Quantized(kv.Cross())], ids=str)
def test_cross_attention_is_filled_once(kind):
    rng, everything = np.random.default_rng(0), kv.masks.bidirectional
    (q, *_), (_, k, v) = random_tokens(rng, None, 2), random_tokens(rng, None, 7)
    layer, positions = (
        kind.init(BATCH, 9, KV_HEADS, DIM, jnp.float32),
        np.full((BATCH, 2), [20, 21]),
    )
    with pytest.raises(kv.CacheError, match="before they were filled"):
        kv.attend(layer, q, None, None, positions, everything)
    frames = np.where(np.arange(7) < np.array([[7], [3], [5]]), np.arange(7), -1)
    _, layer = kv.attend(layer, q, -k, -v, positions, everything)
    first, layer = kv.attend(layer, q, k, v, positions, everything, key_positions=frames)
    k, v = (np.asarray(as_stored(layer.codec, x)) for x in (k, v))
    want = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=jnp.array([7, 3, 5]))
    plain, _ = kv.attend(None, q, k, v, positions, everything, key_positions=frames)
    rows = np.array([2, 2, 0])
    later, _ = kv.attend(kv.reorder(kv.crop(layer, 1), rows), q[rows], None, None, 0 * positions)
    for out, expected in (first, want), (plain, want), (later, want[rows]):
        np.testing.assert_allclose(out, expected, atol=1e-5)


def test_a_latent_cache_equals_attention_to_the_keys_that_it_compresses():
    rng = np.random.default_rng(0)
    shapes = (1, 9, 4, 8), (1, 9, 4, 2), (1, 9, 1, 6), (1, 9, 1, 2), (4, 8, 6), (4, 10, 6)
    q, q_rope, latent, k_rope, to_key, to_value = (
        rng.standard_normal(x, np.float32) for x in shapes
    )
    keys = np.concatenate([np.einsum("btxr,hdr->bthd", latent, to_key), k_rope.repeat(4, 2)], -1)
    values = np.einsum("btxr,hdr->bthd", latent, to_value)
    want = jax.nn.dot_product_attention(
        np.concatenate([q, q_rope], -1), keys, values, is_causal=True
    )
    absorbed = np.concatenate([np.einsum("bthd,hdr->bthr", q, to_key), q_rope], -1)
    layer = kv.Latent(6).init(1, 16, kv_heads=1, head_dim=2, dtype=jnp.float32)
    for own in layer, None:
        out, _ = kv.attend(
            own, absorbed, k_rope, latent, np.arange(9)[None], scale=10**-0.5, latent=True
        )
        np.testing.assert_allclose(np.einsum("bthr,hdr->bthd", out, to_value), want, atol=1e-4)
    assert layer.keys.size + layer.values.size == 16 * (6 + 2)


def test_a_step_describes_a_mixed_batch():
    layer = kv.reserve(filled(kv.Paged(4), 4), 3)
    step = kv.step([[-1, -1, 4], [4, 5, 6], [-1, -1, -1]], [layer, layer])
    table = layer.table.tolist()
    assert jax.tree.map(lambda x: x.tolist(), step._replace(positions=None, offsets=None)) == (
        *(None, [1, 3, 0], [4, 4, 0], [5, 7, 0], [0, 1, -1], table, [1, 3, 0]),
        *([[-1, -1, table[0][1]], [table[1][1]] * 3, [-1] * 3], None),
    )
    with pytest.raises(ValueError, match="of one kind and size"):
        kv.step([[0]] * 3, [layer, filled(kv.Paged(8), 4)])


def test_packed_sequences_restart_a_state():
    x, positions = np.arange(1.0, 6)[None, :, None], np.array([[0, 1, 2, 0, 1]])
    assert kv.convolve(None, x, np.ones((1, 3)), positions)[0].ravel().tolist() == [1, 3, 6, 4, 9]
    with pytest.raises(kv.CacheError, match="do not follow"):
        kv.convolve(kv.Convolution(3).init(1, 1), x, np.ones((1, 3)), positions + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: kv.reorder(layer, [3]), "rows that do not exist"),
        (lambda layer: kv.reorder(layer, [0.5]), "row numbers"),
        (lambda layer: kv.reset(layer, [3]), "not all among"),
        (lambda layer: kv.select(layer, [True]), "has 3 rows"),
        (lambda layer: kv.crop(layer, [1, 2]), "one for each of 3 rows"),
        (lambda layer: kv.crop(layer, -np.array([2, 0, 0])), "give the lengths to keep"),
        (lambda layer: kv.attend(layer, *at(0, 0, 0), kv.masks.prefix(2)), "all of it in one call"),
        (lambda layer: kv.kind_for(kv.masks.causal, kv.Cross()), "an encoder's keys"),
        (lambda layer: kv.reorder({"own": jnp.ones(3)}, [0]), r"cache\['own'\] is not a layer"),
        (lambda layer: kv.crop(jc.offload(layer, "disk"), 1), "on disk"),
        (lambda layer: kv.attend((layer,), *at(0, 0, 0)), "one layer"),
        (lambda layer: kv.attend(layer, at(0, 0, 0)[0], None, None, at(0, 0, 0)[3]), "kv.Cross"),
        (lambda layer: kv.Quantized(bits=2), "8 or 4 bits"),
        (lambda layer: kv.Quantized(kv.Full), "not a kind"),
        (lambda layer: kv.Quantized(bits=4).init(1, 1, 1, 3), "even head_dim"),
        (lambda layer: kv.Sliding(0), "window must be"),
        (lambda layer: kv.Paged(16, pages=0), "pages must be"),
        (lambda layer: kv.Full().init(1, 1, 1, 2, jnp.int8), "see kv.Quantized"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(kv.Full().init(BATCH, 4, KV_HEADS, DIM))


@pytest.mark.parametrize("kind", [*PLAIN[:2], kv.Paged(4)], ids=str)
def test_layers_that_are_stacked_for_a_scan(kind):
    layers = [filled(kind, 9), filled(kind, 9).with_entries(jnp.negative)]

    def stack(layers):
        return jax.tree.map(lambda *parts: jnp.stack(parts), *layers)

    def change(cache):
        return kv.reserve(kv.crop(kv.reset(kv.repeat(cache, 2), [1]), -2), 5)

    assert kv.capacity(stack(layers)) == layers[0].capacity
    jax.tree.map(np.testing.assert_array_equal, change(stack(layers)), stack(change(layers)))


def test_rows_are_selected_under_jit():
    chosen = jax.jit(lambda layer: kv.select(layer, [True, False, True]))(filled(kv.Full(), 2))
    assert chosen.lengths.tolist() == [2, 2]


def test_a_repeated_position_does_not_hide_a_gap_in_pages():
    layer, given = (
        kv.reserve(kv.Paged(4).init(1, 8, KV_HEADS, DIM), 3),
        (np.random.default_rng(0), None, 3, 1),
    )
    with pytest.raises(kv.CacheError, match="do not follow"):
        kv.attend(layer, *random_tokens(*given), np.array([[0, 0, 2]]))


def test_many_paged_rows_under_a_mask_for_each():
    def mask(query, key):
        return (key <= query) & (key >= jnp.arange(16)[:, None, None] % 3)

    outs = [
        kv.attend(kv.reserve(filled(kind, 5, 16), 1), *at(*[5] * 16), kv.masks.sliding(1) | mask)[0]
        for kind in (kv.Paged(4), kv.Full())
    ]
    np.testing.assert_allclose(*outs, atol=1e-6)


@pytest.mark.parametrize("first", [3, 300, 600])
def test_sequences_that_start_again_see_only_themselves(first):
    given, mask = random_tokens(np.random.default_rng(0), None, first + 6), kv.masks.chunked(4)
    positions = np.tile(np.r_[:first, -1, :5], (BATCH, 1))
    out, _ = kv.attend(None, *given, positions, mask)
    for part in slice(first), slice(first, None):
        alone, _ = kv.attend(None, *(x[:, part] for x in given), positions[:, part], mask)
        np.testing.assert_allclose(out[:, part], alone, atol=1e-6)
