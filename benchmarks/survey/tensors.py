"""What needs torch, on a bf16 MLP with norms."""

import copy
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

import interop
from benchmarks import peer
from benchmarks.measure import Result, ms, random_prompts, time_jaxcache
from benchmarks.survey.timing import beside, first_call


def run(is_large: bool, folder: Path) -> Iterator[Result]:
    depth, width, rows = (24, 2200, 70) if is_large else (2, 12, 3)
    size = "232 MB of bf16" if is_large else "1 kB of bf16"
    layers = (
        x for _ in range(depth) for x in (torch.nn.Linear(width, width), torch.nn.LayerNorm(width))
    )
    module, x = torch.nn.Sequential(*layers).bfloat16().eval(), torch.randn(rows, width).bfloat16()
    state, forward = module.state_dict(), torch.no_grad()(lambda: module(x))
    arrays = interop.to_jax(state)
    cloned = "one copy", lambda: [tensor.clone() for tensor in state.values()]
    yield beside(f"`to_jax`, {size}", lambda: interop.to_jax(state), *cloned)
    yield beside(f"`to_torch`, {size}", lambda: interop.to_torch(arrays), *cloned)
    stages = interop.module_stages({"a": copy.deepcopy(module)})

    def use():
        with stages.use("a"):
            pass

    yield beside(f"`module_stages`, in and out, {size}", use, *cloned)
    half = torch.no_grad()(lambda: [module[:depth](x) for _ in range(4)])
    yield beside(
        f"`capture_inputs`, 4 batches, {size}",
        lambda: interop.capture_inputs(module, module[depth], [(x,)] * 4),
        "the layers before",
        half,
    )
    exported = "`torch.export`", lambda: torch.export.export(module, (x,))
    yield beside(f"`to_function`, {size}", lambda: interop.to_function(module, x), *exported)
    fn, weights = interop.to_function(module, x)
    fn, array = jax.jit(fn), interop.to_jax(x)
    yield beside(f"`to_function`'s result, {size}", lambda: fn(weights, array), "eager", forward)

    def build():
        own = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        pairs = (
            (nnx.Linear(width, width, **own), nnx.LayerNorm(width, **own)) for _ in range(depth)
        )
        return nnx.Sequential(*(layer for pair in pairs for layer in pair))

    flax = interop.load_into(nnx.eval_shape(build), module)
    both = lambda: (forward(), flax(array))  # noqa: E731
    yield beside(
        f"`compare`, {size}", lambda: interop.compare(module, flax, x), "both models", both
    )
    yield unported(folder, *((12, 1024) if is_large else (2, 64)))


def unported(folder: Path, depth: int, width: int) -> Result:
    config = transformers.GPTNeoXConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=8,
    )
    theirs = transformers.GPTNeoXForCausalLM(config).bfloat16().eval()
    theirs.save_pretrained(folder)
    prompts, models = random_prompts(2, 100), []
    first = first_call(lambda: models.append(interop.load_model(folder)))
    own, other = (
        np.median([timed(model, prompts, 12).decode for _ in range(3)])
        for timed, model in ((time_jaxcache, models[0]), (peer.time_transformers, theirs))
    )
    work = f"Decode, 2 × 100, GPT-NeoX of depth {depth}, with no port"
    return Result(work, f"{ms(own)}; `load_model` {ms(first)}", f"{ms(other)} (eager)", other / own)
