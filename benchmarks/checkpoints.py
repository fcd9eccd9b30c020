"""Loading and converting checkpoints that are in the page cache."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
from flax import nnx

import interop
import jaxcache as jc
from benchmarks.measure import Result, fresh_memory, ms, race
from jaxcache.memory.spill import cache_directory

MB = 10**6
# The count, inputs and outputs of the Linear layers.
SHAPES = {"16 large tensors": (8, 4096, 8192), "10,000 small tensors": (5000, 32, 48)}


def empty_model(count: int, inputs: int, outputs: int) -> nnx.Module:
    layer = nnx.eval_shape(lambda: nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0)))
    return nnx.List([nnx.clone(layer) for _ in range(count)])


def write(path: Path, count: int, inputs: int, outputs: int) -> None:
    rng = np.random.default_rng(0)
    shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
    values = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    arrays = {f"{i}.{name}": x + i for i in range(count) for name, x in values.items()}
    interop.write_checkpoint(path, arrays)


def by_hand(model: nnx.Module, path: Path) -> nnx.Module:
    import safetensors.torch

    state = safetensors.torch.load_file(path)
    for i, layer in enumerate(model):
        layer.kernel.set_value(jnp.asarray(state[f"{i}.weight"].numpy().T))
        layer.bias.set_value(jnp.asarray(state[f"{i}.bias"].numpy()))
    return model


def peaks(code: str) -> tuple[int, int]:
    """The most memory that a new process holds, before `code` calls `mark` and by its end."""
    start = "def mark(): print(open('/proc/self/status').read())\n"
    output = subprocess.check_output([sys.executable, "-c", f"{start}{code}\nmark()"], text=True)
    before, after = (int(size) << 10 for size in re.findall(r"VmHWM:\s*(\d+)", output))
    return before, after


def loading(path: Path, name: str, shape: tuple[int, int, int]) -> Iterator[Result]:
    def wait(value: object) -> None:
        layers = value if isinstance(value, nnx.List) else ()
        jax.block_until_ready([layer.kernel.get_raw_value() for layer in layers] or value)

    ours, peer = race(
        7,
        wait,
        fresh_memory,
        ours=lambda: jc.onload(interop.read_checkpoint(path)),
        peer=lambda: safetensors.flax.load_file(path),
    )
    yield Result(f"Checkpoint to device arrays, {name}", ms(ours), ms(peer), peer / ours, 3)
    model, filled = empty_model(*shape), empty_model(*shape)

    def prepare() -> None:
        for layer in filled:
            layer.kernel.set_raw_value(None)
        fresh_memory()

    ours, peer = race(
        7,
        wait,
        prepare,
        ours=lambda: interop.load_into(model, path),
        peer=lambda: by_hand(filled, path),
    )
    yield Result(f"Checkpoint to a Flax model, {name}", ms(ours), ms(peer), peer / ours, 4)

    code = f"""
from benchmarks.checkpoints import empty_model, interop, jnp
model, load = empty_model{shape}, interop.load_into
jnp.zeros(1).block_until_ready()
mark()
model = load(model, {str(path)!r})"""
    (before, after), size = peaks(code), path.stat().st_size
    held = f"{(after - before) / MB:,.0f} MB"
    yield Result(
        "Its peak memory, beside the model's size",
        held,
        f"{size / MB:,.0f} MB",
        size / (after - before),
        1 / 1.15,
    )


def converting(folder: Path) -> Iterator[Result]:
    import torch

    largest, source = 4 * 4096 * 8192, folder / "large.pt"
    tensors = {f"{i}.weight": torch.rand(4096, 8192) for i in range(30)}
    torch.save({name: x.T if "5" in name else x for name, x in tensors.items()}, source)
    del tensors
    for options in "--max-shard-size=1GB", "--dtype=bfloat16", "--format=orbax":
        args = ["convert", str(source), str(folder / options.strip("-")), options]
        _, peak = peaks(f"from interop.cli import main\nmark()\nmain({args})")
        limit = 512 * MB + 2 * largest
        sizes = (f"{size / MB:,.0f} MB" for size in (peak, limit))
        yield Result(f"Peak memory of `convert {options}`, 4 GB", *sizes, limit / peak, 1)


def run() -> Iterator[Result]:
    cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory()) as folder:
        for name, shape in SHAPES.items():
            write(path := Path(folder) / f"{shape[0]}.safetensors", *shape)
            yield from loading(path, name, shape)
        yield from converting(Path(folder))
