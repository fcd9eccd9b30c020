"""Runs the named benchmarks, or all that suit this machine, and prints their rows."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

# torch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import table

ON_CPU = "values checkpoints disk command resident caches serving modules deploy"
SUITS = {
    "cpu": f"{ON_CPU} training finetune large_step survey".split(),
    "gpu": ["values", "stages", "gpu", "training"],
    "tpu": ["values", "training"],
}


def alone(fn, *args):
    """In a new process, so that no benchmark inherits another's memory, threads or programs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
known = sorted({name for names in SUITS.values() for name in names})
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
parser.add_argument("--write", action="store_true", help="put them in docs/benchmarks.md too")
args = parser.parse_args()
if unknown := set(args.names) - set(known):
    parser.error(f"there is no benchmark {min(unknown)!r}")

failed = []
for name in args.names or SUITS[alone(jax.default_backend)]:
    try:
        rows = alone(table.measured, name)
    except Exception as error:
        print(error.__cause__ or error, file=sys.stderr)
        failed.append(name)
    else:
        if args.write:
            table.write(rows)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
