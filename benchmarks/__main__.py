"""Runs the named benchmarks, or all that suit this machine, and prints a Markdown table."""

import argparse
import importlib
import os

# torch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

ON_CPU, ON_GPU = (
    [
        "values",
        "checkpoints",
        "disk",
        "command",
        "resident",
        "caches",
        "serving",
        "modules",
        "deploy",
        "training",
        "finetune",
        "large_step",
    ],
    ["values", "checkpoints", "stages", "gpu", "training"],
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(sorted({*ON_CPU, *ON_GPU})))
names = parser.parse_args().names or (ON_GPU if jax.default_backend() == "gpu" else ON_CPU)

print("| Work | jaxcache | Peer | Ratio | Goal |\n|---|---|---|---|---|")
for name in names:
    for result in importlib.import_module(f"benchmarks.{name}").run():
        print(result, flush=True)
