"""Moving nested values: beside `jax.device_put`, plain conversion, and no prefetching."""

import hashlib
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import interop
import jaxcache as jc
from benchmarks.measure import MODEL, Result, ms, race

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
        yield prefetching()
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
    state = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").state_dict()
    del state["lm_head.weight"]  # It is tied, so only the peer would copy it.
    ours, theirs = race(
        7,
        jax.block_until_ready,
        ours=lambda: interop.to_jax(state),
        theirs=lambda: {name: jnp.asarray(tensor.numpy()) for name, tensor in state.items()},
    )
    peer = f"{ms(theirs)} (`jnp.asarray`)"
    yield Result("`to_jax`, SmolLM2-135M in fp32", ms(ours), peer, theirs / ours, 2)


def prefetching() -> Result:
    batches = ({"hidden": torch.randn(8, 512, 1024)} for _ in range(40))
    cache = jc.IntermediatesCache.from_dataloader(batches, to="disk", progress=False)

    def loop(prefetch: int, work: bytes) -> None:
        for _ in cache.iter(prefetch=prefetch):
            hashlib.sha256(work)  # keeps one core busy, and lets go of the interpreter

    probe = bytes(64 << 20)
    read, hashed = race(3, read=lambda: loop(0, b""), hashed=lambda: hashlib.sha256(probe))
    work = bytes(int(len(probe) * read / len(cache) / hashed))
    ours, theirs = race(5, ours=lambda: loop(2, work), theirs=lambda: loop(0, work))
    label = "40 batches of 16 MiB from disk, with compute as long as the read"
    return Result(label, ms(ours), f"{ms(theirs)} (no prefetch)", theirs / ours, 1.6)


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
