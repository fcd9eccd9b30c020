"""Checkpoints of bf16 convolutions, through the functions and the commands."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

import interop
import jaxcache as jc
from benchmarks.measure import Result
from benchmarks.survey.timing import beside, random


def command(*args: object, program: str = "jaxcache") -> None:
    path = Path(sys.executable).with_name(program)
    subprocess.run([path, *map(str, args)], check=True, stdout=subprocess.DEVNULL)


STARTING = "importing jax", partial(command, "-c", "import jax", program="python")


def run(is_large: bool, folder: Path) -> Iterator[Result]:
    count, width = (60, 600) if is_large else (2, 6)
    size, path = "389 MB" if is_large else "1 kB", folder / "ours.safetensors"
    weight = np.asarray(random(width, width, 3, 3, dtype=jnp.bfloat16))
    arrays = {f"{i}.weight": weight.copy() for i in range(count)}
    yield beside(
        f"`write_checkpoint`, {size}",
        lambda: interop.write_checkpoint(path, arrays, overwrite=True),
        "safetensors, with no `fsync`",
        lambda: safetensors.numpy.save_file(arrays, folder / "theirs.safetensors"),
    )
    yield beside(
        f"`read_checkpoint` and `onload`, {size}",
        lambda: jc.onload(interop.read_checkpoint(path)),
        "safetensors",
        lambda: jax.device_put(safetensors.numpy.load_file(path)),
    )

    def build():
        options = {"use_bias": False, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return nnx.List([nnx.Conv(width, width, (3, 3), **options) for _ in range(count)])

    def by_hand():
        return [
            jnp.asarray(x.transpose(2, 3, 1, 0)) for x in safetensors.numpy.load_file(path).values()
        ]

    empty = nnx.eval_shape(build)
    loaded = lambda: nnx.state(interop.load_into(empty, path))  # noqa: E731
    yield beside(f"`load_into`, {size}", loaded, "by hand", by_hand)
    model = interop.load_into(empty, path)
    yield beside(
        f"`state_dict`, {size}",
        lambda: interop.state_dict(model),
        "by hand",
        lambda: [np.asarray(x.kernel[...]).transpose(3, 2, 0, 1).copy() for x in model],
    )
    yield beside(f"`jaxcache inspect`, {size}", partial(command, "inspect", path), *STARTING)
    args = "convert", path, folder / "converted", "--dtype=float16", "--overwrite"
    yield beside(f"`jaxcache convert` to fp16, {size}", partial(command, *args), *STARTING)
