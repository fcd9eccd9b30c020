"""Prefill and decode with all weights in memory, beside transformers, eager and compiled."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import interop
from benchmarks import peer
from benchmarks.measure import MODEL, Result, in_turns, ms, random_prompts, time_jaxcache

SHAPES = (1, 64), (8, 64), (1, 2048), (8, 512)
TOKENS = 24


def run() -> Iterator[Result]:
    ratios = []
    for dtype in "bfloat16", "float32":
        ours, theirs = interop.load_model(MODEL, dtype), peer.load(MODEL, dtype)
        for batch, context in SHAPES:
            prompts = random_prompts(batch, context)
            static = transformers.StaticCache(theirs.config, max_cache_len=context + TOKENS)
            peer.time_transformers(theirs, prompts, 2, static)  # allocates it
            torch.compiler.reset()
            compiled = torch.compile(theirs.forward, dynamic=False)
            times = in_turns(
                7 if context < 512 else 3,
                jaxcache=partial(time_jaxcache, ours, prompts, TOKENS),
                eager=partial(peer.time_transformers, theirs, prompts, TOKENS),
                compiled=partial(peer.time_transformers, compiled, prompts, TOKENS, static),
            )
            own = times.pop("jaxcache")
            for phase, goal in ("prefill", 1.2), ("decode", 1.3):
                best, name = min((getattr(t, phase), name) for name, t in times.items())
                work, seconds = (
                    f"{phase.title()}, {dtype}, {batch} × {context}",
                    getattr(own, phase),
                )
                yield Result(work, ms(seconds), f"{ms(best)} ({name})", best / seconds, goal)
            ratios.append(best / seconds)
    yield Result("Decode, geometric mean", "", "", statistics.geometric_mean(ratios), 2)
