"""A Llama's training step as people write it: plain JAX, fp32 weights, bf16 compute, AdamW."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

OPTIMIZER = optax.adamw(1e-4)


class Shape(NamedTuple):
    vocab: int
    width: int
    hidden: int
    depth: int
    heads: int
    kv_heads: int


LLAMA_3_8B = Shape(128256, 4096, 14336, 32, 32, 8)


def abstract_params(shape: Shape, scanned: bool):
    vocab, width, hidden, depth, heads, kv_heads = shape
    kv = width // heads * kv_heads
    sizes = {"q": (width, width), "k": (width, kv), "v": (width, kv), "o": (width, width)}
    sizes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    sizes |= {"norm1": (width,), "norm2": (width,)}

    def array(*size):
        return jax.ShapeDtypeStruct(size, jnp.float32)

    def layer(*stack):
        return {name: array(*stack, *size) for name, size in sizes.items()}

    layers = layer(depth) if scanned else [layer() for _ in range(depth)]
    ends = {"embed": array(vocab, width), "norm": array(width), "head": array(width, vocab)}
    return {"layers": layers, **ends}


def norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * scale


def rope(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / 500_000 ** (jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def layer(dim, x, p):
    h = norm(x, p["norm1"])
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], -1, dim) for name in "qkv")
    attended = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
    x = x + attended.reshape(x.shape) @ p["o"]
    h = norm(x, p["norm2"])
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def make_step(shape: Shape, wrap=lambda layer: layer):
    block = wrap(functools.partial(layer, shape.width // shape.heads))

    def loss(params, tokens):
        params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        x = params["embed"][tokens]
        if isinstance(params["layers"], dict):
            x, _ = jax.lax.scan(lambda x, p: (block(x, p), None), x, params["layers"])
        else:
            x = functools.reduce(block, params["layers"], x)
        logits = (norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, jnp.roll(tokens, -1, 1)
        ).mean()

    def step(state, tokens):
        params, moments = state
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    return step
