"""Decode on a GPU with weights on the host: beside accelerate, and beside the link."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import interop
from benchmarks import peer
from benchmarks.measure import Result, in_turns, ms, random_prompts, time_jaxcache
from jaxcache.generation.generate import plan_generation

# Llama 3.2 3B's shape: 6.4 GB in bf16. The weights are random, so no network is needed.
CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
BUDGET, TOKENS = "2GiB", 8


def run() -> Iterator[Result]:
    prompts = random_prompts(1, 64)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            config = transformers.LlamaConfig(**CONFIG)
            resident = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        resident.save_pretrained(folder)
        ours = interop.load_model(folder)
        theirs = peer.load(
            folder, "bfloat16", device_map="auto", max_memory={0: BUDGET, "cpu": "64GiB"}
        )

        def compare(model, tokens, **budgets):
            return in_turns(
                3,
                ours=partial(time_jaxcache, ours, prompts, tokens, **budgets),
                theirs=partial(peer.time_transformers, model, prompts, tokens, device="cuda"),
            ).values()

        own, other = compare(theirs, TOKENS, device_memory=BUDGET)
        for phase in "prefill", "decode":
            a, b = getattr(own, phase), getattr(other, phase)
            yield Result(
                f"{phase.title()} from the host, {BUDGET}", ms(a), f"{ms(b)} (accelerate)", b / a, 2
            )
        request = {"batch": 1, "prompt_tokens": 64, "max_new_tokens": TOKENS}
        rate = plan_generation(ours, **request, device_memory=BUDGET).plan.moved_bytes / own.decode
        link = link_rate()
        rates = f"{rate / 1e9:.1f} GB/s", f"{link / 1e9:.1f} GB/s (the link)"
        yield Result(f"Decode from the host, {BUDGET}", *rates, rate / link, 0.85)

        own, other = compare(resident, 32)
        for phase in "prefill", "decode":
            a, b = getattr(own, phase), getattr(other, phase)
            yield Result(f"{phase.title()}, resident", ms(a), f"{ms(b)} (eager)", b / a, 2)


def link_rate() -> float:
    """Bytes per second for the fastest of five copies of 1 GiB from pinned memory."""
    source = torch.ones(1 << 30, dtype=torch.uint8).pin_memory()
    target, seconds = source.cuda(), []
    for _ in range(5):
        started = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return len(source) / min(seconds)
