import functools
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import interop  # noqa: F401 (adds torch)
import jaxcache as jc
from jaxcache.memory import progress
from jaxcache.memory.buffers import Memory
from tests.values import Pair, each_tier

Cache = jc.IntermediatesCache


def numbered(count, **options):
    return Cache.from_dataloader(({"x": np.full(4, i), "i": i} for i in range(count)), **options)


def listed(cache):
    return [{name: np.asarray(x).tolist() for name, x in batch.items()} for batch in cache]


@each_tier
def test_edits_agree_with_a_list_of_dicts_and_leave_older_caches_alone(tier):
    rng = np.random.default_rng(0)
    history = [(Cache(to=tier).append({}), [{}])]
    for step in range(150):
        cache, expected = history[rng.integers(len(history))]
        expected = [dict(batch) for batch in expected]
        i, name = rng.integers(-len(expected), len(expected)), "abc"[rng.integers(3)]
        values = {name: [np.array, torch.tensor, jnp.array][step % 3]([step])}
        if (action := rng.integers(3)) == 0:
            history.append((cache.append(values), [*expected, {name: [step]}]))
        elif action == 1 and expected[i].pop(name, None):
            history.append((cache.delete(i, name), expected))
        else:
            expected[i][name] = [step]
            history.append((cache.update(i, values), expected))
    for cache, expected in history:
        assert (len(cache), listed(cache)) == (len(expected), expected)


def test_a_dataloader_of_sequences():
    x, y = torch.arange(12.0).reshape(6, 2), torch.arange(6)
    cache = Cache.from_dataloader(DataLoader(TensorDataset(x, y), batch_size=4))
    assert [(a.tolist(), b.tolist()) for a, b in cache][1] == (x[4:].tolist(), [4, 5])
    a, _ = cache.map(lambda batch: {0: batch[0] + 1}).fetch(1)
    assert a.tolist() == (x[4:] + 1).tolist()
    assert list(cache.update(0, {"h": x}).fetch(0)) == [0, 1, "h"]
    assert list(cache.delete(0, 0).fetch(0)) == list(cache.fetch(0, 1)) == [1]


def test_a_batch_keeps_its_container():
    ones = torch.ones(2)
    cache = Cache().append(Pair(ones, 1)).append(transformers.BatchEncoding({"ids": ones}))
    later = cache.update(0, {1: ones + 1}).update(1, {"h": ones + 2})
    assert (later[0].second.tolist(), later[1].h.tolist()) == ([2, 2], [3, 3])
    assert later.delete(1, "ids")[1].h.tolist() == [3, 3]
    assert (cache[0].second, list(cache[1])) == (1, ["ids"])


@each_tier
@pytest.mark.parametrize("make", [np.ones, torch.ones, jnp.ones])
def test_an_array_in_every_batch_is_stored_once(tier, make):
    mask = make(1000)
    cache = Cache.from_dataloader(({"a": mask, "b": [mask]} for _ in range(5)), to=tier)
    cache = cache.update(0, {"c": mask}).map(lambda batch: batch)
    assert getattr(cache.size(), f"{tier}_bytes") == mask.nbytes
    assert all(batch["a"] is batch["b"][0] for batch in cache)


@each_tier
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_loader_that_refills_one_buffer(tier, make):
    def loader(buffer):
        for i in range(4):
            buffer.data[-1] = i  # which torch does not count as a change
            yield {"x": buffer}

    cache = Cache.from_dataloader(loader(make(5000)), to=tier)
    assert [batch["x"][-1] for batch in cache] == [0, 1, 2, 3]


def test_a_layer_may_change_its_batch_in_place():
    cache = numbered(2).map(lambda batch: {"x": np.add(batch["x"], 5, out=batch["x"])})
    assert [batch["x"][0] for batch in cache] == [5, 6]


@pytest.mark.parametrize("make", [np.ones, jnp.ones])
def test_what_exceeds_the_host_budget_goes_to_disk(make):
    nbytes = make(1000).nbytes
    batches = ({"x": make(1000) * i} for i in range(10))
    cache = Cache.from_dataloader(batches, host_memory=3.5 * nbytes)
    assert (cache.size().host_bytes, cache.size().disk_bytes) == (3 * nbytes, 7 * nbytes)
    mapped = cache.map(lambda batch: {"x": batch["x"] + 1})
    assert jc.report([cache, mapped]).host_bytes == 3 * nbytes
    del cache
    assert mapped.append({"x": make(1000)}).size().host_bytes == nbytes
    assert [batch["x"][0] for batch in mapped] == list(range(1, 11))


def test_replacing_a_large_value_frees_it():
    cache = Cache(host_memory="5MiB").append({"h": np.ones(1 << 18), "ids": np.ones(4)})
    for _ in range(3):
        cache = cache.update(0, {"h": np.ones(1 << 18)})
    assert cache.size().disk_bytes == 0


@pytest.mark.parametrize("prefetch", [0, 1, 3, 50])
def test_iteration_is_in_order_and_only_so_far_ahead(prefetch, monkeypatch):
    cache, fetched, fetch = numbered(8, to="disk"), [], Cache.fetch
    monkeypatch.setattr(Cache, "fetch", lambda *a, **k: fetched.append(a[1]) or fetch(*a, **k))
    for i, batch in enumerate(cache.iter("i", prefetch)):
        assert batch == {"i": i}
        for thread in threading.enumerate():
            if thread.name == "jaxcache-prefetch":
                thread.join()
        assert sorted(fetched) == list(range(min(i + prefetch + 1, 8)))


@pytest.mark.parametrize("full", [np.full, torch.full, jnp.full])
def test_a_batch_that_is_kept_is_never_overwritten_by_a_later_one(full):
    cache = Cache.from_dataloader(({"x": full((1 << 20,), i)} for i in range(12)), to="disk")
    kept = [batch["x"][5:] for i, batch in enumerate(cache) if i % 3 == 0]
    assert [(int(x.min()), int(x.max())) for x in kept] == [(i, i) for i in range(0, 12, 3)]


def test_an_error_ahead_reaches_the_caller_in_its_turn_and_no_thread_stays(monkeypatch):
    cache, before = numbered(6), threading.enumerate()
    for _ in cache:
        break
    assert threading.enumerate() == before
    with pytest.raises(ZeroDivisionError):
        cache.map(lambda batch: 1 / 0)
    assert threading.enumerate() == before
    batches = cache.delete(2, "x").iter("x")
    assert [next(batches)["x"][0] for _ in range(2)] == [0, 1]
    with pytest.raises(KeyError, match=r"batch 2 has no 'x', only \['i'\]"):
        next(batches)
    monkeypatch.setattr(Memory, "read_into", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(cache)
    assert threading.enumerate() == before


def test_long_work_shows_progress(capsys, monkeypatch):
    numbered(3).map(dict)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    numbered(3, progress=False).map(dict, progress=False)
    assert capsys.readouterr().err == ""
    numbered(3).map(dict)
    shown = capsys.readouterr().err
    assert "Caching: 3" in shown
    assert "Mapping: 100%" in shown


def test_bad_requests_are_refused():
    cache = numbered(2)
    for call, error, message in [
        (functools.partial(cache.fetch, 2), IndexError, "no batch 2: the cache has 2"),
        (functools.partial(cache.delete, 0, ["y"]), KeyError, "has no 'y'"),
        (functools.partial(cache.append, np.ones(2)), TypeError, "batch 2 is a ndarray"),
        (functools.partial(cache.map, lambda batch: None), TypeError, "not as a NoneType"),
        (functools.partial(cache.iter, prefetch=-1), ValueError, "prefetch=-1"),
        (functools.partial(Cache, "cuda"), TypeError, "not a place to onload to"),
        (
            functools.partial(jc.onload, [cache]),
            TypeError,
            r"value\[0\] is a jc.IntermediatesCache",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
