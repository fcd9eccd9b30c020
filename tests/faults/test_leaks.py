"""Long runs hold no more at their end than soon after their start."""

import gc
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxcache as jc
from jaxcache.memory.buffers import return_freed_memory
from tests.faults import subjects
from tests.faults.subjects import BUDGETS, descriptors, matrices
from tests.values import each_tier


def usage():
    gc.collect()
    return_freed_memory()
    return {
        "bytes": psutil.Process().memory_info().rss,
        "objects": sys.getallocatedblocks(),
        "descriptors": descriptors(),
    }


def check_flat(before, after, rounds):
    assert after["descriptors"] <= before["descriptors"]
    assert after["objects"] - before["objects"] < rounds / 2
    assert after["bytes"] - before["bytes"] < 8 << 20


@pytest.mark.parametrize(("tier", "steps"), [("host", 10_000), ("disk", 2000)])
def test_decoding(tier, steps, tmp_path):
    model = subjects.language_model(subjects.written(tmp_path, weights := matrices(0)))
    count, usages = itertools.count(1), []

    def on_token(row, token):
        if next(count) in (500, steps):
            usages.append(usage())

    tokens = jc.generate(model, [[3]], steps, on_token=on_token, **BUDGETS[tier])
    assert tokens == [subjects.continuation(weights, 3, steps)]
    check_flat(*usages, steps - 500)


@each_tier
def test_offloading(tier, tmp_path):
    value = {"jax": jnp.ones(1 << 15), "numpy": np.ones(1 << 14)}
    kept = jc.offload(value, tier, directory=tmp_path)  # which holds the spill file open
    for cycle in range(1100):
        if cycle == 100:
            before = usage()
        value = jc.onload(jc.offload(value, tier, directory=tmp_path))
    check_flat(before, usage(), 1000)
    np.testing.assert_equal(*jax.device_get((value, jc.onload(kept))))
