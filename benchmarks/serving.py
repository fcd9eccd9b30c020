"""64 requests of mixed lengths, in the same bytes of cache as transformers has."""

import time
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch
import transformers

import interop
import jaxcache as jc
from benchmarks import peer
from benchmarks.measure import MODEL, Result
from jaxcache import kv
from jaxcache.generation.continuous import Continuous

PEER_BATCH, PAGE_SIZE = 16, 16


def workload() -> tuple[list[list[int]], list[int]]:
    """Prompts of 64 to 704 tokens, and answers of 16 to 240: 512 together, on average."""
    rng = np.random.default_rng(0)
    lengths, limits = (
        rng.permutation(np.linspace(*ends, 64)).astype(int) for ends in ((64, 704), (16, 240))
    )
    return [rng.integers(3, 32_000, n).tolist() for n in lengths], limits.tolist()


def timed(fn) -> float:
    started = time.perf_counter()
    fn()
    return time.perf_counter() - started


def in_batches(model, prompts: list[list[int]], limits: list[int]) -> None:
    for i in range(0, len(prompts), PEER_BATCH):
        rows, count = prompts[i : i + PEER_BATCH], max(limits[i : i + PEER_BATCH])
        ids = torch.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
        config = transformers.GenerationConfig(
            max_new_tokens=count, eos_token_id=-1, pad_token_id=0
        )
        model.generate(ids, config, attention_mask=ids > 0)


def continuously(
    model, prompts: list[list[int]], limits: list[int], slots: int, patience: float
) -> int:
    """Returns how many requests it finished within `patience` seconds."""
    options = {
        "generation_config": transformers.GenerationConfig(eos_token_id=-1, pad_token_id=0),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=slots // 32, max_batch_tokens=256
        ),
    }
    with model.continuous_batching_context_manager(**options) as manager:
        for prompt, limit in zip(prompts, limits, strict=True):
            manager.add_request(prompt, max_new_tokens=limit)
        end = time.perf_counter() + patience
        results = [
            manager.get_result(timeout=max(end - time.perf_counter(), 0.01)) for _ in prompts
        ]
        manager.stop(block=True, hard_stop=True)
    return sum(result is not None and not result.error for result in results)


def run() -> Iterator[Result]:
    prompts, limits = workload()
    # What the peer's largest batch takes.
    groups = (slice(i, i + PEER_BATCH) for i in range(0, 64, PEER_BATCH))
    slots = PEER_BATCH * max(max(map(len, prompts[x])) + max(limits[x]) for x in groups)
    model, kind, used = (
        interop.load_model(MODEL, "bfloat16"),
        kv.Paged(PAGE_SIZE, slots // PAGE_SIZE),
        [],
    )
    decode = Continuous._decode

    def watched(self):
        used.append((sum(request.stored for request in self.running), len(self.pool.holders)))
        return decode(self)

    marks = []
    with mock.patch.object(Continuous, "_decode", watched):
        ready = lambda: marks.append(time.perf_counter())  # noqa: E731
        jc.generate(model, prompts, limits, cache=kind, eos_token_ids=(), on_ready=ready)
    ours, (filled, pages) = time.perf_counter() - marks[0], np.sum(used, axis=0)
    waste = 1 - filled / (pages * PAGE_SIZE)
    yield Result("Unfilled slots in the pages in use", f"{waste:.1%}", "", 0.04 / waste, 1)

    theirs = peer.load(MODEL, "bfloat16")
    work, seconds = (
        f"64 requests in {slots:,} slots",
        timed(lambda: in_batches(theirs, prompts, limits)),
    )
    yield Result(work, f"{ours:.1f} s", f"{seconds:.1f} s (batched `generate`)", seconds / ours, 2)
    started, patience = time.perf_counter(), 3 * ours
    done = continuously(theirs, prompts, limits, slots, patience)
    seconds = min(time.perf_counter() - started, patience)
    taken = f"{seconds:.1f} s" if done == 64 else f"{done} done in {seconds:.0f} s"
    yield Result(work, f"{ours:.1f} s", f"{taken} (continuous batching)", seconds / ours, 2)
