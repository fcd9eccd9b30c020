"""Decoding with each kind of cache, beside the matching one in transformers."""

import importlib.util
import json
import tempfile
import types
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from transformers import cache_utils

import interop
import jaxcache as jc
from benchmarks import peer
from benchmarks.measure import MODEL, Result, in_turns, ms, race, random_prompts, time_jaxcache
from interop.source import Source
from jaxcache import kv
from jaxcache.generation.session import CPU_OPTIONS

CONTEXTS, TOKENS, WINDOW = (2048, 8192), 24, 1024


def row(work: str, ours: float, peers: dict[str, float]) -> Result:
    name = min(peers, key=peers.get)
    return Result(f"Decode, {work}", ms(ours), f"{ms(peers[name])} ({name})", peers[name] / ours, 2)


def decode_ours(model: jc.Model, context: int, kind=None) -> float:
    return time_jaxcache(model, random_prompts(1, context), TOKENS, cache=kind).decode


def decode_theirs(model, context: int, cache=None) -> float:
    return peer.time_transformers(model, random_prompts(1, context), TOKENS, cache).decode


@torch.no_grad()
def decode_compiled(model, context: int) -> float:
    """With a static cache. Only the decoding step is compiled."""
    torch.compiler.reset()
    compiled = torch.compile(model.forward, dynamic=False)

    def forward(ids, **options):
        return (compiled if ids.shape[1] == 1 else model)(ids, **options)

    cache = transformers.StaticCache(model.config, max_cache_len=context + TOKENS)
    return decode_theirs(forward, context, cache)


def whole_context() -> Iterator[Result]:
    ours, theirs = interop.load_model(MODEL, "bfloat16"), peer.load(MODEL, "bfloat16")
    for context in CONTEXTS:
        peers = {"dynamic": decode_theirs(theirs, context)}
        yield row(f"`Growing`, {context:,}", decode_ours(ours, context, kv.Growing()), peers)
        peers["static, compiled"] = decode_compiled(theirs, context)
        for kind in kv.Full(), kv.Paged():
            yield row(
                f"`{type(kind).__name__}`, {context:,}", decode_ours(ours, context, kind), peers
            )
        for bits in 8, 4:
            if importlib.util.find_spec("hqq"):  # or the peer is the faster, unquantized cache
                cache = transformers.QuantizedCache("hqq", theirs.config, nbits=bits)
                peers = {"HQQ": decode_theirs(theirs, context, cache)}
            yield row(
                f"{bits} bits, {context:,}",
                decode_ours(ours, context, kv.Quantized(bits=bits)),
                peers,
            )

    def of_capacity(capacity: int):
        fixed = lambda batch, _, kind: ours.init_cache(batch, capacity)  # noqa: E731
        model = jc.Model(jc.onload(ours.params), ours.step, fixed)
        return partial(time_jaxcache, model, random_prompts(1, 116), TOKENS)

    large, small = (t.decode for t in in_turns(9, a=of_capacity(8192), b=of_capacity(256)).values())
    work = "Decode at context 128, capacity 8,192"
    yield Result(work, ms(large), f"{ms(small)} (capacity 256)", small / large, 1 / 1.2)


def other_families(folder: Path) -> Iterator[Result]:
    source = Source.of(MODEL)
    config = source.json("config.json") | {"model_type": "mistral", "sliding_window": WINDOW}
    (folder / "sliding").mkdir()
    (folder / "sliding/config.json").write_text(json.dumps(config))
    (folder / "sliding/model.safetensors").symlink_to(source.folder / "model.safetensors")
    ours, theirs = (
        load(folder / "sliding", "bfloat16") for load in (interop.load_model, peer.load)
    )
    for context in CONTEXTS:
        # Compiled, a sliding layer recompiles for every token (transformers 5.27).
        peers = {"dynamic": decode_theirs(theirs, context)}
        yield row(f"`Sliding`, {context:,}", decode_ours(ours, context), peers)

    theirs = transformers.MambaForCausalLM(
        transformers.MambaConfig(num_hidden_layers=24)
    ).bfloat16()
    theirs.eval().save_pretrained(folder / "mamba")

    def forward(ids, past_key_values, **options):
        out = theirs(ids, cache_params=past_key_values, use_cache=True, **options)
        return types.SimpleNamespace(logits=out.logits, past_key_values=out.cache_params)

    ours = interop.load_model(folder / "mamba")
    yield row("Mamba, any context", decode_ours(ours, 64), {"eager": decode_theirs(forward, 64)})


def single_layers() -> Iterator[Result]:
    """The kinds that no built-in text model has: attention alone, through 30 layers."""
    attention = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    for context in CONTEXTS:
        cases = {
            "Chunked": (kv.Chunked(WINDOW), kv.masks.chunked(WINDOW), 9, 3, 64, 64),
            "Cross": (kv.Cross(), kv.masks.bidirectional, 9, 3, 64, 64),
            "Latent": (kv.Latent(256), kv.masks.causal, 16, 1, 32, 256),
        }
        for name, (kind, mask, heads, kv_heads, key_dim, value_dim) in cases.items():
            is_latent = name == "Latent"
            sizes = (
                (heads, key_dim + value_dim * is_latent),
                (kv_heads, key_dim),
                (kv_heads, value_dim),
            )
            q, k, v = (jnp.ones((1, context - 1, *size), jnp.bfloat16) for size in sizes)
            attend = partial(kv.attend, mask=mask, latent=is_latent)
            layer = kind.init(1, context, kv_heads, key_dim)
            _, layer = jax.jit(attend)(layer, q, k, v, np.arange(context - 1)[None])
            state = [[jax.tree.map(jnp.copy, layer) for _ in range(30)]]
            new = (None, None) if name == "Cross" else (k[:, :1], v[:, :1])

            @jax.jit(donate_argnums=0, compiler_options=CPU_OPTIONS)
            def step(cache, q, new, positions, attend=attend):
                for i, layer in enumerate(cache):
                    out, cache[i] = attend(layer, q, *new, positions)
                    q += out[..., :1]
                return cache, q

            rest = q[:, :1], new, np.array([[context - 1]])

            def ours(step=step, state=state, rest=rest):
                state[0], out = step(state[0], *rest)
                return out.block_until_ready()

            layers = [
                cache_utils.DynamicSlidingWindowLayer(WINDOW)
                if name == "Chunked"
                else cache_utils.DynamicLayer()
                for _ in range(30)
            ]
            q, k, v = (torch.ones(1, n, context - 1, dim, dtype=torch.bfloat16) for n, dim in sizes)
            for own in layers:
                own.update(k, v)

            def theirs(layers=layers, name=name, token=(q[:, :, :1], k[:, :, :1], v[:, :, :1])):
                for own in layers:
                    k, v = (own.keys, own.values) if name == "Cross" else own.update(*token[1:])
                    if name == "Latent":  # with its heads as rows, so that the one key is shared
                        attention(token[0].transpose(1, 2), torch.cat([v, k], -1), v)
                    else:
                        attention(token[0], k, v)

            own_time, their_time = (race(9, run=run)[0] for run in (ours, theirs))
            yield row(f"`{name}`, attention alone, {context:,}", own_time, {"dynamic": their_time})


def run() -> Iterator[Result]:
    yield from single_layers()
    yield from whole_context()
    with tempfile.TemporaryDirectory() as folder:
        yield from other_families(Path(folder))
