"""The cached operations under a plain `jax.jit`, beside what one would write by hand."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxcache as jc
from benchmarks.measure import Result
from benchmarks.survey.timing import beside, looping, random
from jaxcache import kv

donating = partial(jax.jit, donate_argnums=0)


def run(is_large: bool, folder: Path) -> Iterator[Result]:
    rows, length, dim = (12, 3000, 96) if is_large else (3, 40, 24)
    for dtype in jnp.float32, jnp.bfloat16:
        yield from attention(rows, length, dim, dtype)
    yield from state(rows, length // 4, 8 * dim)
    yield multi_head(rows, length, dim)
    yield mask(rows, length)


def attention(rows: int, length: int, dim: int, dtype: object) -> Iterator[Result]:
    q, k = (random(rows, length, heads, dim, dtype=dtype) for heads in (10, 5))
    positions, name = np.tile(np.arange(length), (rows, 1)), jnp.dtype(dtype).name
    ours = partial(jax.jit(kv.attend), None, q[:1], k[:1], k[:1], positions[:1])
    plain = jax.jit(partial(jax.nn.dot_product_attention, is_causal=True))
    work, peer = f"`kv.attend`, {name}", "`dot_product_attention`"
    yield beside(f"{work}, {length:,} tokens", ours, peer, partial(plain, q[:1], k[:1], k[:1]))

    layer = kv.Full().init(rows, length + 24, 5, dim, dtype)
    layer = donating(lambda *args: kv.attend(*args)[1])(layer, k, k, k, positions)
    token, size = (q[:, -1:], k[:, -1:], k[:, -1:], positions[:, -1:]), f"{rows} × {length:,}"

    @donating
    def by_hand(cache, q, k, v, positions):
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=positions[0, 0], axis=1)
        cache = put(cache[0], k), put(cache[1], v)
        return cache, jax.nn.dot_product_attention(
            q, *cache, key_value_seq_lengths=positions[:, 0] + 1
        )

    step = donating(lambda *args: kv.attend(*args)[::-1])
    yield beside(
        f"{work}, decoding {size}",
        looping(lambda last: step(last[0], *token), [jax.tree.map(jnp.copy, layer)]),
        peer,
        looping(lambda last: by_hand(last[0], *token), [(k + 0, k + 1)]),
    )
    if dtype == jnp.float32:
        order, cache = np.arange(rows)[::-1], [layer] * 2
        peer = "indexing the rows", lambda: [k[order] for _ in range(4)]
        yield beside(f"`kv.reorder`, {size}", lambda: kv.reorder(cache, order), *peer)
        yield beside(
            f"`kv.select`, `repeat` and `check`, {size}",
            lambda: (kv.repeat(kv.select(cache, order % 3 == 0), 3), kv.check(cache)),
            *peer,
        )
        yield beside(
            f"`kv.crop`, `reserve` and `reset`, {size}",
            lambda: kv.reset(kv.reserve(kv.crop(cache, -2), 1)),
            *peer,
        )


def state(rows: int, length: int, channels: int) -> Iterator[Result]:
    x, weight = random(rows, length, channels), random(channels, 5)
    positions, size = np.tile(np.arange(length), (rows, 1)), f"{rows} × {length:,} × {channels}"

    @jax.jit
    def shifted(x, weight):
        padded = jnp.pad(x, ((0, 0), (4, 0), (0, 0)))
        return sum(padded[:, i : i + length] * weight[:, i] for i in range(5))

    ours = partial(
        jax.jit(kv.convolve), kv.Convolution(5).init(rows, channels), x, weight, positions
    )
    yield beside(f"`kv.convolve`, {size}", ours, "shifted sums", partial(shifted, x, weight))

    def update(total, token):
        return (0.9 * total + token,) * 2

    recur = jax.jit(lambda layer, x, positions: kv.recur(layer, update, x[:, 0], x, positions))
    scan = jax.jit(lambda x: jax.lax.scan(update, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1))
    ours = partial(recur, kv.Recurrent().init(rows, (channels,)), x, positions)
    yield beside(f"`kv.recur`, {size}", ours, "`lax.scan`", partial(scan, x))


def mask(rows: int, length: int) -> Result:
    def ours(is_real):
        positions, masks = kv.masks.positions_of(is_real), kv.masks
        return masks.dense(masks.sliding(9) | masks.chunked(20), positions, length)

    @jax.jit
    def by_hand(is_real):
        q, k = (is_real.cumsum(1) - 1)[..., None], jnp.arange(length)
        return is_real[..., None] & (k <= q) & ((q - k < 9) | (q // 20 == k // 20))

    calls = [partial(fn, random(rows, length) > -0.05) for fn in (jax.jit(ours), by_hand)]
    return beside(f"`kv.masks.dense`, {rows} × {length:,}", calls[0], "by hand", calls[1])


def multi_head(rows: int, length: int, dim: int) -> Result:
    step, calls = nnx.jit(lambda module, x: module(x)), []
    for kind in jc.MultiHeadAttention, nnx.MultiHeadAttention:
        module = kind(6, 6 * dim, decode=True, rngs=nnx.Rngs(0))
        module.init_cache((rows, length, 6 * dim))
        calls.append(partial(step, module, random(rows, 1, 6 * dim)))
    work = f"`MultiHeadAttention`, the first tokens of {rows} × {length:,}"
    return beside(work, calls[0], "Flax's", calls[1])
