"""transformers, driven by a bare greedy loop, which is faster than its own `generate`."""

import time

import torch
import transformers

from benchmarks.measure import Times

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(name, dtype: str, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=getattr(torch, dtype), **options
    )


@torch.no_grad()
def time_transformers(forward, prompts, tokens: int, cache=None, device="cpu") -> Times:
    if cache is not None:
        cache.reset()
    started, arrivals = time.perf_counter(), []
    ids = torch.tensor(prompts, device=device)
    for _ in range(tokens):
        out = forward(ids, past_key_values=cache, logits_to_keep=1)
        ids, cache = out.logits.argmax(-1), out.past_key_values
        ids.tolist()
        arrivals.append(time.perf_counter())
    return Times.of(started, arrivals)
