"""The public functions and commands, on inputs that nothing was tuned to.

Where torch is not installed, the rows that need it are left out.
"""

import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Result
from benchmarks.survey import caches, files, functions, models, values
from jaxcache.memory.spill import cache_directory


def run() -> Iterator[Result]:
    parts = [values, functions, caches, files, models]
    if importlib.util.find_spec("torch"):
        parts.append(importlib.import_module("benchmarks.survey.tensors"))
    cache_directory().mkdir(parents=True, exist_ok=True)
    for part in parts:
        for is_large in False, True:
            with tempfile.TemporaryDirectory(dir=cache_directory()) as folder:
                yield from part.run(is_large, Path(folder))
