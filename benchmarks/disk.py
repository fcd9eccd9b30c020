"""Decode with weights on disk: beside accelerate, and beside the disk when nothing is cached."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import interop
import jaxcache as jc
from benchmarks import peer
from benchmarks.measure import MODEL, Result, Times, in_turns, ms, random_prompts, time_jaxcache
from interop.source import Source
from jaxcache.generation.generate import plan_generation
from jaxcache.memory.buffers import allocate

TOKENS = 24
BUDGETS = "192MiB", "96MiB"


def run() -> Iterator[Result]:
    prompts, model = random_prompts(1, 64), interop.load_model(MODEL, "bfloat16")
    path = Source.of(MODEL).folder / "model.safetensors"
    for budget in BUDGETS:
        budgets = {"device_memory": budget, "host_memory": 0}
        with tempfile.TemporaryDirectory() as folder:
            limits = {"device_map": "auto", "max_memory": {"cpu": budget}, "offload_folder": folder}
            theirs = peer.load(MODEL, "bfloat16", **limits)
            times = in_turns(
                5,
                ours=partial(time_jaxcache, model, prompts, TOKENS, **budgets),
                theirs=partial(peer.time_transformers, theirs, prompts, TOKENS),
            )
        del theirs  # what it has mapped cannot be dropped from the page cache
        own, other = times["ours"].decode, times["theirs"].decode
        yield Result(
            f"Decode from disk, {budget}", ms(own), f"{ms(other)} (accelerate)", other / own, 3
        )

    for budget in BUDGETS:
        budgets = {"device_memory": budget, "host_memory": 0}
        layout = plan_generation(model, batch=1, prompt_tokens=64, max_new_tokens=TOKENS, **budgets)
        rates = [
            (layout.plan.moved_bytes / cold_step(model, prompts, path, budgets), *read_rates(path))
            for _ in range(7)
        ]
        own, *disk = (statistics.median(column) for column in zip(*rates, strict=True))
        for name, rate in zip(("plain reads", "direct reads"), disk, strict=True):
            sides = f"{own / 1e9:.2f} GB/s", f"{rate / 1e9:.2f} GB/s (the disk, {name})"
            yield Result(f"Decode from disk, not cached, {budget}", *sides, own / rate, 0.85)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_step(model: jc.Model, prompts: list[list[int]], path: Path, budgets: dict) -> float:
    """Seconds per step, with the file dropped from the page cache after each."""
    arrivals = []

    def on_token(row: int, token: int) -> None:
        arrivals.append(time.perf_counter())
        evict(path)

    jc.generate(model, prompts, TOKENS, eos_token_ids=(), on_token=on_token, **budgets)
    return Times.of(0, arrivals).decode


def read_rates(path: Path) -> tuple[float, float]:
    """Bytes per second for the whole file in order, plain and direct, by one thread or four."""
    piece = 4 << 20
    size = path.stat().st_size // piece * piece
    buffer, rates = allocate(8 * piece, alignment=piece), []
    buffer.fill(0)
    for flags in 0, os.O_DIRECT:
        for threads in 1, 4:
            descriptor = os.open(path, os.O_RDONLY | flags)

            def read(offset: int, descriptor: int = descriptor) -> int:
                return os.preadv(descriptor, [buffer[offset % len(buffer) :][:piece].data], offset)

            evict(path)
            started = time.perf_counter()
            with ThreadPoolExecutor(threads) as pool:
                total = sum(pool.map(read, range(0, size, piece)))
            rates.append(total / (time.perf_counter() - started))
            os.close(descriptor)
    return max(rates[:2]), max(rates[2:])
