"""Moving values, saving them, and taking turns."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxcache as jc
from benchmarks.measure import Result
from benchmarks.survey.timing import beside, random


def run(is_large: bool, folder: Path) -> Iterator[Result]:
    count, shape = (24, (1999, 3001)) if is_large else (7, (3, 5))
    tree = {f"w{i}": random(*shape, dtype=jnp.float16) + i for i in range(count)}
    size = "288 MB of fp16" if is_large else "7 tiny arrays"
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    host = device.with_memory_kind("pinned_host")
    on_host = jax.device_put(tree, host)

    def there_and_back(value):
        return jax.device_put(jax.device_put(value, host), device)

    def through_a_file():
        np.savez(folder / "peer.npz", **tree)
        return jax.device_put(dict(np.load(folder / "peer.npz")))

    work = f"`offload` and `onload`, {size}"
    yield beside(
        work, lambda: jc.onload(jc.offload(tree)), "`device_put`", lambda: there_and_back(tree)
    )
    yield beside(
        f"{work}, disk", lambda: jc.onload(jc.offload(tree, "disk")), "`np.savez`", through_a_file
    )
    views = [np.array(x).T for x in tree.values()]
    copies = lambda: [x.copy("K").copy("K") for x in views]  # noqa: E731
    yield beside(
        f"{work}, NumPy, transposed", lambda: jc.onload(jc.offload(views)), "two copies", copies
    )

    many = jax.device_put([np.full(300, i, np.int16) for i in range(10_000 if is_large else 3)])
    work = f"{len(many):,} arrays of int16"
    yield beside(
        f"`pack` and `onload`, {work}",
        lambda: jc.onload(jc.pack(many)),
        "`device_put`",
        lambda: there_and_back(many),
    )
    summed = lambda: sum(x.nbytes for x in jax.tree.leaves(many))  # noqa: E731
    yield beside(f"`report`, {work}", lambda: jc.report(many), "a sum of `nbytes`", summed)

    stages, cache = jc.Stages({"a": tree}), jc.IntermediatesCache().append(tree)

    def use():
        with stages.use("a") as value:
            jax.block_until_ready(value)

    fetch = lambda: jax.device_put(on_host, device)  # noqa: E731
    yield beside(f"`Stages.use`, {size}", use, "`device_put`", fetch)
    double = jax.jit(lambda batch: jax.tree.map(lambda x: x * 2, batch))
    yield beside(
        f"`IntermediatesCache.map`, {size}",
        lambda: cache.map(double),
        "`device_put`",
        lambda: jax.device_put(double(fetch()), host),
    )

    orbax, paths = ocp.StandardCheckpointer(), (folder / str(i) for i in itertools.count())

    def by_orbax():
        orbax.save(path := next(paths), on_host)
        orbax.wait_until_finished()
        return orbax.restore(path, on_host)

    def saved():
        jc.save(path := next(paths), on_host)
        return jc.restore(path, like=on_host)

    yield beside(f"`save` and `restore`, {size}", saved, "Orbax", by_orbax)
