import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import chex
import numpy as np
import pytest
from safetensors.numpy import save_file

import interop
import jaxcache as jc
from jaxcache.memory.files import File
from jaxcache.streaming.staged_runner import StagedRunner
from tests.streaming.programs import DEPTH, MATRIX_BYTES, batch, layers, unrolled

pytestmark = pytest.mark.usefixtures("small_budgets", "exact_products")


def save(path, weights):
    save_file(
        {f"{i}.{k}": np.asarray(x) for i, p in enumerate(weights) for k, x in p.items()}, path
    )
    arrays = interop.read_checkpoint(path)
    return [{k: arrays[f"{i}.{k}"] for k in p} for i, p in enumerate(weights)]


def test_equal_stages_share_an_executable(compilations):
    run, args = jc.stream(unrolled, 3 * MATRIX_BYTES), (jc.offload(layers(), to="disk"), batch())
    assert len(run.plan(*args).stages) == DEPTH
    run(*args)
    assert (
        0 < compilations.count("jit(streamed_stage)") <= 3
    )  # the first, the last, and those between


def test_the_next_stage_is_read_before_this_one_is_computed(monkeypatch):
    weights, read = jc.offload([p["w"] for p in layers()], to="disk"), threading.Semaphore(0)
    read_into, compute, computed = File.read_into, StagedRunner.compute, []

    def noted(self, buffer, offset):
        read_into(self, buffer, offset)
        read.release()

    def after_the_next_read(*args):
        for _ in range({0: 2, DEPTH - 1: 0}.get(len(computed), 1)):
            assert read.acquire(timeout=30)
        computed.append(None)
        return compute(*args)

    monkeypatch.setattr(File, "read_into", noted)
    monkeypatch.setattr(StagedRunner, "compute", after_the_next_read)
    jc.stream(lambda ws, x: [x := x @ w for w in ws][-1], 3 * MATRIX_BYTES)(weights, batch())
    assert len(computed) == DEPTH


def test_a_truncated_file_is_named_and_the_function_still_works(tmp_path):
    run, weights = jc.stream(unrolled, 3 * MATRIX_BYTES), save(tmp_path / "w.safetensors", layers())
    expected = run(weights, batch())
    os.truncate(tmp_path / "w.safetensors", 3 * MATRIX_BYTES)
    with pytest.raises(OSError, match=r"w\.safetensors was changed or truncated"):
        run(weights, batch())
    chex.assert_trees_all_equal(
        run(save(tmp_path / "new.safetensors", layers()), batch()), expected
    )


def test_a_file_replaced_by_name_keeps_its_old_values(tmp_path):
    weights = save(tmp_path / "w.safetensors", layers())
    save(tmp_path / "other.safetensors", layers()[::-1])
    os.replace(tmp_path / "other.safetensors", tmp_path / "w.safetensors")
    result = jc.stream(unrolled, 3 * MATRIX_BYTES)(weights, batch())
    chex.assert_trees_all_close(result, unrolled(layers(), batch()), atol=1e-5)


def test_calls_from_several_threads_on_different_weights():
    run, x = jc.stream(unrolled, 3 * MATRIX_BYTES), batch()
    models = [layers()[i:] + layers()[:i] for i in range(4)]
    parked = [jc.offload(weights, to="disk") for weights in models]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda weights: run(weights, x), parked * 20))
    chex.assert_trees_all_close(results, [unrolled(w, x) for w in models] * 20, atol=1e-5)


def test_reading_threads_end_with_the_function():
    before = set(threading.enumerate())
    run = jc.stream(unrolled, 3 * MATRIX_BYTES)
    run(jc.offload(layers(), to="disk"), batch()).block_until_ready()
    readers = set(threading.enumerate()) - before
    del run
    gc.collect()
    for thread in readers:
        thread.join(timeout=30)
    assert readers
    assert not any(thread.is_alive() for thread in readers)


def test_a_function_does_not_keep_its_arguments_file_open():
    run, weights = jc.stream(unrolled, 4 * MATRIX_BYTES), jc.offload(layers(), to="disk")
    closed = threading.Event()
    weakref.finalize(weights[0]["w"].storage, closed.set)
    run(weights, batch()).block_until_ready()
    del weights
    gc.collect()
    assert closed.wait(timeout=30)
