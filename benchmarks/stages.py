"""Modules and batches to a GPU: beside `.to("cuda")`."""

import copy
from collections.abc import Iterator

import torch

import interop
import jaxcache as jc
from benchmarks.measure import Result, ms, race

CUDA = torch.device("cuda")


def run() -> Iterator[Result]:
    for label, width, depth in (
        ("1 GiB in 64 tensors", 4096, 32),
        ("32 MiB in 512 tensors", 256, 256),
    ):
        layers = (torch.nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(depth))
        yield from swap(label, torch.nn.Sequential(*layers))
    ids = torch.ones(8, 2048, dtype=torch.long)
    hidden = {"hidden": torch.randn(8, 2048, 4096).bfloat16(), "ids": ids, "mask": ids + 0}
    yield fetch("128 MiB in 3 tensors", hidden)
    yield fetch("4 MiB in 32 tensors", {f"x{i}": ids + i for i in range(32)})


def wait(_: object) -> None:
    torch.cuda.synchronize()


def swap(label: str, module: torch.nn.Module) -> Iterator[Result]:
    plain = copy.deepcopy(module)
    on_cpu = [parameter.data for parameter in plain.parameters()]
    stages = interop.module_stages({"stage": module}, onload_device=CUDA)

    def staged() -> None:
        with stages.use("stage"):
            pass

    def there() -> None:
        plain.to(CUDA)
        for parameter, data in zip(plain.parameters(), on_cpu, strict=True):
            parameter.data = data

    ours, one_way = race(7, wait, ours=staged, there=there)
    ours_again, both = race(5, wait, ours=staged, both=lambda: plain.to(CUDA).to("cpu"))
    work = f"Stage in and out, {label}"
    yield Result(work, ms(ours), f'{ms(one_way)} (`to("cuda")` alone)', one_way / ours, 2)
    yield Result(work, ms(ours_again), f'{ms(both)} (and `to("cpu")`)', both / ours_again, 2)


def fetch(label: str, batch: dict[str, torch.Tensor]) -> Result:
    cache = jc.IntermediatesCache(CUDA).append(batch)
    ours, theirs = race(
        25,
        wait,
        ours=lambda: cache.fetch(0),
        theirs=lambda: {name: tensor.to(CUDA) for name, tensor in batch.items()},
    )
    peer = f'{ms(theirs)} (`to("cuda")`)'
    return Result(f"Batch fetch, {label}", ms(ours), peer, theirs / ours, 2)
