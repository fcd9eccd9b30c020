import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.files import File
from tests.faults import subjects
from tests.faults.subjects import BUDGETS, X, chain, matrices
from tests.values import each_tier

THREADS = 4


def together(work):
    """`work(i)` in each of several threads, which start at once and take turns often."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda i: (barrier.wait(), work(i))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("tier", BUDGETS)
def test_generating_on_one_model(tier, tmp_path, monkeypatch):
    model = subjects.language_model(subjects.written(tmp_path, weights := matrices(0)))
    reads, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *args: reads.append(read_into(*args)))
    results = together(lambda i: jc.generate(model, [[i]], 20, **BUDGETS[tier])[0])
    assert results == [subjects.continuation(weights, i, 20) for i in range(THREADS)]
    assert tier == "disk" or len(reads) == len(weights)


def test_the_first_calls_of_a_stream_with_different_shapes():
    run, parked = subjects.streamed(), jc.offload([matrices(i) for i in range(THREADS)], "disk")

    def work(i):
        x = np.stack([X] * (1 + i % 2))
        for _ in range(10):
            np.testing.assert_array_equal(run(parked[i], x), chain(matrices(i), x))

    together(work)


@each_tier
def test_offloading_and_onloading(tier):
    def work(i):
        for cycle in range(40):
            value = [jnp.full(2000, i * 100 + cycle), np.full(999, cycle), np.full(7, i)]
            park = jc.pack if cycle % 2 else jc.offload
            np.testing.assert_equal(*jax.device_get((jc.onload(park(value, tier)), value)))

    together(work)


def test_stages_in_use_by_several():
    stages = jc.Stages({str(i): jnp.full(9, i) for i in range(3)}, "disk")

    def work(i):
        for turn in range(i, i + 40):
            with stages.use(str(turn % 3), prefetch=str((turn + 1) % 3)) as x:
                assert x.tolist() == [turn % 3] * 9

    together(work)
    stages.close()


def test_the_collector_stays_on_if_one_thread_leaves_as_another_enters(monkeypatch):
    first, is_enabled = without_collecting(), gc.isenabled
    first.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", lambda: (is_enabled(), first.__exit__(None, None, None))[0])
        with without_collecting():
            pass
    assert gc.isenabled()
