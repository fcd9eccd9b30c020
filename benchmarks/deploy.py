"""SmolLM2 written with no cache and deployed, beside its original and the built-in model."""

import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import interop
import jaxcache as jc
from benchmarks.measure import MODEL, Result, in_turns, ms, race, random_prompts, time_jaxcache

CONTEXT, TOKENS, DEPTH, DIM = 512, 24, 30, 64
NAMES = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "before": "input_layernorm",
    "after": "post_attention_layernorm",
}


def norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def rope(x, positions):
    angles = positions[..., None, None] * 1e5 ** -(jnp.arange(0, DIM, 2) / DIM)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def layer(x, w, positions, times):
    h = norm(x, w["before"])
    q, k, v = (times(h, w[name]).reshape(*x.shape[:2], -1, DIM) for name in "qkv")
    h = jax.nn.dot_product_attention(rope(q, positions), rope(k, positions), v, is_causal=True)
    x += times(h.reshape(x.shape), w["o"])
    h = norm(x, w["after"])
    return x + times(jax.nn.silu(times(h, w["gate"])) * times(h, w["up"]), w["down"])


def unrolled(params, tokens, positions):
    """With matrices as torch has them."""
    x = params["table"][tokens]
    for w in params["layers"]:
        x = layer(x, w, positions, lambda x, w: x @ w.T)
    return norm(x, params["norm"]) @ params["table"].T


def scanned(params, tokens, positions):
    """With matrices as Flax has them, stacked."""
    step = lambda x, w: (layer(x, w, positions, jnp.matmul), None)  # noqa: E731
    x, _ = jax.lax.scan(step, params["table"][tokens], params["layers"])
    return norm(x, params["norm"]) @ params["table"].T


def parameters(built_in: jc.Model, apply, depth: int = DEPTH):
    w = jc.onload(built_in.params)
    layers = [
        {
            short: jnp.copy(w[f"model.layers.{i % DEPTH}.{name}.weight"])
            for short, name in NAMES.items()
        }
        for i in range(depth)
    ]
    if apply is scanned:
        layers = jax.tree.map(lambda *x: jnp.stack([own.T for own in x]), *layers)
    return {
        "table": w["model.embed_tokens.weight"],
        "norm": w["model.norm.weight"],
        "layers": layers,
    }


def run() -> Iterator[Result]:
    for dtype in "bfloat16", "float32":
        built_in = interop.load_model(MODEL, dtype)
        for apply in unrolled, scanned:
            params, style = parameters(built_in, apply), f"{apply.__name__}, {dtype}"
            model = jc.transforms.deploy(apply, params)
            for batch in 1, 8:
                prompts = random_prompts(batch, CONTEXT // batch)
                each = {"ours": model, "theirs": built_in}
                timed = {k: partial(time_jaxcache, x, prompts, TOKENS) for k, x in each.items()}
                ours, theirs = (times.decode for times in in_turns(5, **timed).values())
                work = f"Deployed decode, {style}, {batch} × {CONTEXT // batch}"
                yield Result(work, ms(ours), f"{ms(theirs)} (built-in)", theirs / ours, 1 / 1.1)
                if batch == 1:
                    last = jax.jit(lambda *args, apply=apply: apply(*args)[:, -1].argmax(-1))
                    again = partial(last, params, np.array(prompts), np.arange(CONTEXT)[None])
                    (whole,) = race(3, jax.block_until_ready, again=again)
                    yield Result(work, ms(ours), f"{ms(whole)} (original)", whole / ours, 10)
    built_in = interop.load_model(MODEL)
    for depth in DEPTH, 2 * DEPTH, 4 * DEPTH:
        params = parameters(built_in, unrolled, depth)
        jax.clear_caches()
        started = time.perf_counter()
        jc.transforms.deploy(unrolled, params, check=False)
        seconds, allowed = time.perf_counter() - started, 5 * depth / DEPTH
        work = f"The pipeline without its check, {depth} layers"
        yield Result(work, f"{seconds:.1f} s", f"{allowed:.0f} s (allowed)", allowed / seconds, 1)
