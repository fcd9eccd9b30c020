"""Moving nested values: beside `jax.device_put`, plain conversion, and no prefetching."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import interop
import jaxcache as jc
from benchmarks.measure import MODEL, Result, fresh_memory, ms, race

TREES = {
    "1,000 leaves of 1 KiB": [(16, 16)] * 1000,
    "1,000 leaves of as many shapes": [(1 + i % 25, 1 + i // 25) for i in range(1000)],
    "10 leaves of 1 KiB": [(16, 16)] * 10,
    "100 leaves of 2 MiB": [(512, 1024)] * 100,
    "4 leaves of 64 MiB": [(4096, 4096)] * 4,
}


def run() -> Iterator[Result]:
    yield from round_trips()
    if jax.default_backend() == "cpu":
        yield from conversion()
        yield from prefetching()
        yield scaling()


def round_trips() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    host = device.with_memory_kind("pinned_host")
    for label, shapes in TREES.items():
        tree = {f"w{i}": jnp.array(rng.random(s, np.float32)) for i, s in enumerate(shapes)}
        contenders = {
            "theirs": lambda tree=tree: jax.device_put(jax.device_put(tree, host), device),
            "offload": lambda tree=tree: jc.onload(jc.offload(tree)),
            "pack": lambda tree=tree: jc.onload(jc.pack(tree)),
        }
        started = time.perf_counter()
        jax.block_until_ready(contenders["pack"]())
        first = time.perf_counter() - started
        theirs, offload, pack = race(15, jax.block_until_ready, **contenders)
        peer = f"{ms(theirs)} (`device_put`)"
        if len(shapes) == 1000:
            ours = f"{ms(pack)}; first call {ms(first)}"
            yield Result(f"`pack` and `onload`, {label}", ours, peer, theirs / pack, 5)
        goal = 2 if "64 MiB" in label and jax.default_backend() == "cpu" else 1
        yield Result(f"`offload` and `onload`, {label}", ms(offload), peer, theirs / offload, goal)


def conversion() -> Iterator[Result]:
    import transformers

    state = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").state_dict()
    del state["lm_head.weight"]  # It is tied, so only the peer would copy it.
    contenders = {
        "ours": lambda: interop.to_jax(state),
        "theirs": lambda: {name: jnp.asarray(tensor.numpy()) for name, tensor in state.items()},
    }

    ours, theirs = race(7, jax.block_until_ready, prepare=fresh_memory, **contenders)
    peer = f"{ms(theirs)} (`jnp.asarray`)"
    yield Result("`to_jax`, SmolLM2-135M in fp32", ms(ours), peer, theirs / ours, 2)


def prefetching() -> Iterator[Result]:
    import torch

    batches = ({"hidden": torch.randn(8, 512, 1024)} for _ in range(40))
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        cache = jc.IntermediatesCache.from_dataloader(
            batches, to="disk", directory=folder, progress=False
        )

        def evict() -> None:
            for link in Path("/proc/self/fd").iterdir():
                if link.is_symlink() and str(link.readlink()).startswith(folder):
                    os.fsync(int(link.name))
                    os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)

        def compare(prepare, compute) -> tuple[str, str, float]:
            def loop(prefetch: int, seconds: float) -> None:
                for _ in cache.iter(prefetch=prefetch):
                    compute(seconds)

            each = race(3, prepare=prepare, read=lambda: loop(0, 0))[0] / len(cache)
            both = {"ours": lambda: loop(2, each), "theirs": lambda: loop(0, each)}
            ours, theirs = race(5, prepare=prepare, **both)
            return ms(ours), f"{ms(theirs)} (no prefetch)", theirs / ours

        work = "Iteration over 40 batches of 16 MiB"
        yield Result(f"{work} in the page cache, waiting", *compare(int, time.sleep), 1.6)
        yield Result(f"{work} from disk, one core computing", *compare(evict, keep_busy), 1.6)


def keep_busy(seconds: float) -> None:
    """Takes this much processor time, without holding the interpreter's lock."""
    end, block = time.thread_time() + seconds, bytes(1 << 18)
    while time.thread_time() < end:
        hashlib.sha256(block)


def scaling() -> Result:
    def fill(count: int) -> None:
        cache = jc.IntermediatesCache()
        for i in range(count):
            cache = cache.append({"ids": np.full(8, i)})
        for i in range(count):
            cache = cache.update(i, {"hidden": np.full(8, 0.5)})

    many, few = race(3, many=lambda: fill(100_000), few=lambda: fill(10_000))
    times = f"{many:.1f} s ({many / few:.1f} times as long)", f"{few:.2f} s (10,000)"
    return Result("100,000 batches appended and updated", *times, 10 * few / many, 10 / 12)
