"""Small language models with no cache, each written in another style."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import jaxcache as jc

VOCAB, WIDTH, HEADS, DIM = 48, 32, 4, 8


def random(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(rng.normal(0, 0.25, shape), jnp.float32) for name, shape in shapes.items()
    }


def norm(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 100.0 ** -(jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def layer_weights(seed, *lead):
    square, half = (*lead, WIDTH, WIDTH), (*lead, WIDTH, WIDTH // 2)
    return random(seed, q=square, k=half, v=half, o=square, up=square, gate=square, down=square)


def block(w, x, positions, window=None):
    q, k, v = ((norm(x) @ w[name]).reshape(*x.shape[:2], -1, DIM) for name in "qkv")
    k, v = jnp.repeat(rope(k, positions), 2, axis=2), jnp.repeat(v, 2, axis=2)
    scores = jnp.einsum("bthd,bshd->bhts", rope(q, positions), k) / DIM**0.5
    back = positions[:, None, :, None] - positions[:, None, None, :]
    seen = back >= 0 if window is None else (back >= 0) & (back < window)
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
    x += jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape) @ w["o"]
    return x + (jax.nn.silu(norm(x) @ w["gate"]) * (norm(x) @ w["up"])) @ w["down"]


def unrolled(*windows):
    def apply(params, tokens, positions):
        x = params["table"][tokens]
        for w, window in zip(params["layers"], windows, strict=True):
            x = block(w, x, positions, window)
        return norm(x) @ params["table"].T

    layers = [layer_weights(i + 1) for i in range(len(windows))]
    return apply, random(0, table=(VOCAB, WIDTH)) | {"layers": layers}


def scanned():
    def apply(params, tokens, positions):
        @jax.checkpoint
        def layer(x, own):
            return block(own[0], x, positions, own[1]), None

        layers = params["layers"], jnp.array([6, 1 << 30, 4])
        return norm(lax.scan(layer, params["table"][tokens], layers)[0]) @ params["table"].T

    return apply, random(0, table=(VOCAB, WIDTH)) | {"layers": layer_weights(1, 3)}


def with_nnx():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
            self.place = nnx.Embed(64, WIDTH, rngs=rngs)
            self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(
                HEADS, WIDTH, decode=False, normalize_qk=True, rngs=rngs
            )
            self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)
            self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

        def __call__(self, tokens, positions):
            x = self.embed(tokens) + self.place(positions)
            x += self.dropout(self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens)))
            return self.head(x)

    return lambda model, tokens, positions: model(tokens, positions), Model(nnx.Rngs(0))


def with_linen():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            return x + nn.Conv(WIDTH, (3,), kernel_dilation=2, padding="CAUSAL")(nn.gelu(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens, positions):
            places = self.param("places", nn.initializers.normal(), (1, 40, WIDTH))
            x = nn.Embed(VOCAB, WIDTH)(tokens) + places[:, : tokens.shape[1]]
            stack = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            x, _ = nn.scan(Layer, in_axes=nn.broadcast, **stack)()(x, nn.make_causal_mask(tokens))
            return nn.Dense(VOCAB)(x)

    ids = jnp.zeros((1, 2), int)
    return Model().apply, jax.jit(Model().init)(jax.random.key(0), ids, ids)


def with_equinox():
    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP

        def __call__(self, tokens):
            x = jax.vmap(self.embed)(tokens)
            x += self.attention(x, x, x, mask=jnp.tril(jnp.ones((len(x), len(x)), bool)))
            return jax.vmap(self.mlp)(x)

    a, b, c = jax.random.split(jax.random.key(0), 3)
    model = Model(
        eqx.nn.Embedding(VOCAB, WIDTH, key=a),
        eqx.nn.MultiheadAttention(HEADS, WIDTH, key=b),
        eqx.nn.MLP(WIDTH, VOCAB, 64, 1, key=c),
    )
    return lambda model, tokens, positions: jax.vmap(model)(tokens), model


def state_space_hybrid():
    def mamba(w, x, is_parallel):
        u, gate = jnp.split(norm(x) @ w["in"], 2, -1)
        u = lax.conv_general_dilated(u.mT, w["conv"], (1,), [(3, 3)], feature_group_count=WIDTH)
        u = jax.nn.silu((u + w["bias"][:, None])[..., : x.shape[1]].mT)
        delta, b, c = jax.nn.softplus(u @ w["dt"]), u @ w["b"], u @ w["c"]
        decay = jnp.exp(-delta[..., None] * jnp.exp(w["a"]))
        drive = (delta * u)[..., None] * b[:, :, None]
        if is_parallel:
            join = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])  # noqa: E731
            y = jnp.einsum(
                "btdn,btn->btd", lax.associative_scan(join, (decay, drive), axis=1)[1], c
            )
        else:

            def step(state, token):
                state = token[0] * state + token[1]
                return state, jnp.einsum("bdn,bn->bd", state, token[2])

            tokens = [part.swapaxes(0, 1) for part in (decay, drive, c)]
            y = lax.scan(step, jnp.zeros_like(drive[:, 0]), tokens)[1].swapaxes(0, 1)
        return x + (y * jax.nn.silu(gate)) @ w["out"]

    def apply(params, tokens, positions):
        x = mamba(params["first"], params["table"][tokens], False)
        x = mamba(params["last"], block(params["middle"], x, positions), True)
        return norm(x) @ params["table"].T

    square, thin = (WIDTH, WIDTH), (WIDTH, 4)
    shapes = {"in": (WIDTH, 2 * WIDTH), "conv": (WIDTH, 1, 4), "bias": (WIDTH,), "dt": square}
    shapes |= {"a": thin, "b": thin, "c": thin, "out": square}
    layers = {"first": random(1, **shapes), "middle": layer_weights(2), "last": random(3, **shapes)}
    return apply, random(0, table=(VOCAB, WIDTH)) | layers


def latent(is_summed):
    def apply(w, tokens, positions):
        x, heads = w["table"][tokens], (*tokens.shape, HEADS, -1)
        q, q_rope = jnp.split((x @ w["q"]).reshape(heads), [DIM], -1)
        c, k_rope = jnp.split(x @ w["down"], [12], -1)
        k, v = jnp.split((norm(c) @ w["up"]).reshape(heads), [DIM], -1)
        if is_summed:
            k, v = ((norm(c) @ w[name]).reshape(heads) for name in "kv")
        q_rope, k_rope = rope(q_rope, positions), rope(k_rope[:, :, None], positions)
        if is_summed:
            scores = jnp.einsum("bthd,bshd->bhts", q, k)
            scores += 2 * jnp.einsum("bthd,bsd->bhts", q_rope, k_rope[:, :, 0])
        else:
            k = jnp.concatenate([k, jnp.broadcast_to(k_rope, q_rope.shape)], -1)
            scores = jnp.einsum("bthd,bshd->bhts", jnp.concatenate([q, q_rope], -1), k)
        weights = jax.nn.softmax(scores * 0.3, where=jnp.tri(x.shape[1], dtype=bool))
        x += jnp.einsum("bhts,bshd,hde->bte", weights, v, w["o"])
        return x @ w["table"].T

    shapes = {"q": (WIDTH, 48), "down": (WIDTH, 16), "up": (12, 56), "o": (HEADS, 6, WIDTH)}
    return apply, random(0, table=(VOCAB, WIDTH), k=(12, 32), v=(12, 24), **shapes)


def vision_language():
    """The first two positions are an image's patches."""

    def decoder(layers, x, positions):
        for w in layers:
            x = block(w, x, positions)
        return norm(x)

    def host(params, graphs, tokens, positions, *, image):
        patches = graphs["vision"](params["patches"], image)
        own = jnp.take_along_axis(patches, jnp.minimum(positions, 1)[..., None], axis=1)
        x = jnp.where(positions[..., None] < 2, own, params["table"][tokens])
        return graphs["text"](params["layers"], x, positions) @ params["table"].T

    graphs = {"vision": lambda w, image: jnp.tanh(image - image.mean(1, keepdims=True)) @ w}
    params = random(0, table=(VOCAB, WIDTH), patches=(6, WIDTH))
    params["layers"] = [layer_weights(1), layer_weights(2)]
    return jc.transforms.Module(host, params, graphs | {"text": decoder})


def assert_cached(model, original, length=20, kind=None, atol=2e-4, **inputs):
    """Rows read chunks and single tokens, out of step. `original` sees all at once."""
    tokens = np.random.default_rng(0).integers(VOCAB, size=(2, length), dtype=np.int32)
    wanted = jax.jit(original)(tokens, np.tile(np.arange(length), (2, 1)), **inputs)
    cache, done = model.init_cache(2, length, kind), np.zeros(2, int)
    for counts in np.tile([[8, 1], [1, 3], [0, 8], [1, 1]], (length, 1)):
        counts = np.minimum(counts, length - done)[:, None]
        positions = np.where(np.arange(8) < counts, done[:, None] + np.arange(8), -1)
        chunk, done = np.take_along_axis(tokens, positions, 1), done + counts[:, 0]
        cache = jc.kv.reserve(cache, counts[:, 0])
        logits, cache = model.step(model.params, cache, chunk, positions, **inputs)
        rows, real = np.nonzero(positions >= 0)[0], positions >= 0
        np.testing.assert_allclose(
            np.asarray(logits, float)[real],
            np.asarray(wanted, float)[rows, positions[real]],
            atol=atol,
        )
        if (done == length).all():
            break
    assert (done == length).all()
    return cache


def greedy(original, prompt, count, **inputs):
    """With no cache: the whole text again for each token."""
    text, run = np.zeros((1, len(prompt) + count), np.int32), jax.jit(original)
    text[0, : len(prompt)] = prompt
    for i in range(len(prompt), text.shape[1]):
        text[0, i] = np.asarray(run(text, np.arange(text.shape[1])[None], **inputs))[
            0, i - 1
        ].argmax()
    return text[0, len(prompt) :].tolist()
