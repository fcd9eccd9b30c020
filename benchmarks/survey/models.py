"""Generation with random weights: a tiny Gemma 2, and a Qwen3 ten times the size of SmolLM2."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import interop
import jaxcache as jc
from benchmarks.measure import Result, ms, race, random_prompts, time_jaxcache
from benchmarks.survey.files import STARTING, command
from benchmarks.survey.timing import beside, first_call, random
from interop.models import abstract_model

SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"
SHAPES = {"gemma2": (96, 200, 4, 4, 24), "qwen3": (2048, 6144, 26, 16, 128)}
VOCAB, ROWS, PROMPT, TOKENS = 50_000, 3, 37, 8


def write(folder: Path, kind: str) -> None:
    config = {"model_type": kind, "vocab_size": VOCAB, "dtype": "bfloat16", "sliding_window": 32}
    config |= dict(zip(SIZES, SHAPES[kind], strict=True))
    config |= {"num_key_value_heads": config["num_attention_heads"] // 2}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    specs = abstract_model(folder).params
    weights = {name: random(*spec.shape, dtype=spec.dtype) for name, spec in specs.items()}
    interop.write_checkpoint(folder / "model.safetensors", weights)
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCAB)})
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))


def run(is_large: bool, folder: Path) -> Iterator[Result]:
    write(folder, "qwen3" if is_large else "gemma2")
    size = "Qwen3 of 1.4B" if is_large else "Gemma 2 of 5M"
    yield beside(
        f"`load_model` and `load_tokenizer`, {size}",
        lambda: (interop.load_model(folder), interop.load_tokenizer(folder)),
        "the tokenizer alone",
        lambda: tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    yield from generation(interop.load_model(folder), size)
    yield beside(f"`jaxcache plan`, {size}", partial(command, "plan", folder), *STARTING)
    args = "generate", folder, "--prompt=7", "--max-new-tokens=1"
    yield beside(f"`jaxcache generate`, one token, {size}", partial(command, *args), *STARTING)
    yield deployment(*((40, 640) if is_large else (1, 40)))


def generation(model: jc.Model, size: str) -> Iterator[Result]:
    count, prompts = sum(x.size for x in model.params.values()), random_prompts(ROWS, PROMPT)
    greedy = partial(time_jaxcache, model, prompts, TOKENS)
    first, times = first_call(greedy), greedy()
    a, b, line = random(512, 4096, dtype=jnp.bfloat16), random(4096, 4096), random(1 << 27)
    product = partial(jnp.inner, a, b.astype(a.dtype), preferred_element_type=jnp.float32)
    reading, multiplying = race(3, jax.block_until_ready, a=line.sum, b=product)
    reading *= 2 * count / line.nbytes
    multiplying *= ROWS * PROMPT * count / (len(a) * b.size)
    work, own = f"`generate`, {size}, {ROWS} × {PROMPT}", f"{ms(times.prefill)}; first {ms(first)}"
    peer = f"{ms(multiplying)} (its products, at the rate of a large one)"
    yield Result(f"{work}, prefill", own, peer, multiplying / times.prefill)
    peer = f"{ms(reading)} (reading the weights once)"
    yield Result(f"{work}, decode", ms(times.decode), peer, reading / times.decode)

    def generate(prompts=prompts, **options):
        return partial(jc.generate, model, prompts, TOKENS, eos_token_ids=(), **options)

    for name, variant in {
        "top-p": generate(temperature=0.8, top_p=0.9),
        "3 beams of one prompt": generate(prompts[:1], num_beams=3),
        "8-bit pages": generate(cache=jc.kv.Quantized(jc.kv.Paged())),
    }.items():
        yield beside(f"{work}, {TOKENS} tokens, {name}", variant, "greedy", generate())


def deployment(depth: int, width: int) -> Result:
    def apply(params, tokens, positions):
        x = params["table"][tokens]
        for w in params["layers"]:
            q, k, v = jnp.einsum("btd,dnhk->nbthk", jax.nn.standardize(x), w)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x @ params["table"].T

    layers = [random(width, 3, 5, width // 5) / (i + 1) for i in range(depth)]
    params, ids = {"table": random(999, width), "layers": layers}, np.arange(8)[None]
    return beside(
        f"`deploy` with its check, depth {depth}",
        lambda: jc.transforms.deploy(apply, params),
        "compiling the original",
        lambda: jax.jit(lambda *args: apply(*args))(params, ids, ids),
    )
