"""The table that ends docs/benchmarks.md: a row for each benchmark's machine, then its own."""

import importlib
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import jax

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
HEADER = "| Work | jaxcache | Peer | Ratio | Goal |\n|---|---|---|---|---|\n"
PEERS = "torch", "transformers", "accelerate"


def measured(name: str) -> str:
    """Runs a benchmark, printing each row as it comes, and returns them all."""
    rows = []
    for result in importlib.import_module(f"benchmarks.{name}").run():
        print(result, flush=True)
        rows.append(f"{result}\n")
    peers = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in PEERS if x in sys.modules)
    title = f"**`{name}`, {jax.default_backend().upper()}, jax {jax.__version__}**"
    return f"| {title} | {hardware()} | {peers} | | |\n{''.join(rows)}"


def hardware() -> str:
    if (device := jax.devices()[0]).platform != "cpu":
        return device.device_kind
    # A virtual machine's name may leave out the generation, which the family gives.
    found = re.search(
        r"family\s*: (.*)\n.*\nmodel name\s*: (.*)", Path("/proc/cpuinfo").read_text()
    )
    name = f"{found[2]}, family {found[1]}" if found else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {name}"


def write(rows: str, page: Path = PAGE) -> None:
    """Replaces the rows of the same benchmark, platform and jax release, or adds to the end."""
    prose, _, table = page.read_text(encoding="utf-8").partition(HEADER)
    groups = filter(None, [*re.split(r"(?m)^(?=\| \*\*)", table), rows])
    by_title = {group.split("**")[1]: group for group in groups}
    page.write_text(prose + HEADER + "".join(by_title.values()), encoding="utf-8")
