import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import interop  # noqa: F401 (adds torch)
import jaxcache as jc
from jaxcache.memory.spill import Extent
from tests.values import each_tier

BYTES = 4000


def three(tier="host"):
    shared = jnp.full(1000, 9.0, "float32")
    own = {name: [jnp.full(500, i, "float32") for _ in "12"] for i, name in enumerate("abc")}
    return jc.Stages({"a": [*own["a"], shared], "b": [*own["b"], shared], "c": own["c"]}, tier)


def on_device():
    """The bytes that JAX holds in device memory."""
    return sum(x.nbytes for x in jax.live_arrays() if x.sharding.memory_kind == "device")


@each_tier
def test_the_device_holds_only_the_stages_in_use_or_prefetched(tier):
    gc.collect()
    before, stages = on_device(), three(tier)

    def held():
        assert jc.report(stages).device_bytes == on_device() - before
        return (on_device() - before) / BYTES

    assert (held(), getattr(jc.report(stages), f"{tier}_bytes")) == (0, 4 * BYTES)
    with stages.use("a", prefetch="b") as a:
        assert (held(), a[0][0], a[2][0]) == (3, 0, 9)
    assert held() == 1
    assert all(x.is_deleted() for x in a)
    with stages.use("c", prefetch=["a", "b"]):
        assert held() == 4
    with stages.use("a", "b") as (a, b):
        assert (held(), b[0][0]) == (3, 1)
        assert a[2] is b[2]
    assert held() == 0


def test_blocks_nest_and_an_exception_frees_too():
    stages = three()
    with stages.use("a") as a:
        with pytest.raises(ZeroDivisionError), stages.use("b", "a"):
            _ = 1 / 0
        assert a[2][0] == 9
        assert jc.report(stages).device_bytes == 2 * BYTES
    assert jc.report(stages).device_bytes == 0


def test_a_stage_is_read_in_one_piece_and_a_prefetched_one_not_again(monkeypatch):
    stages = jc.Stages({n: [torch.ones(i + 1) for i in range(20)] for n in "ab"}, "disk")
    reads, read_into = [], Extent.read_into
    monkeypatch.setattr(Extent, "read_into", lambda *args: reads.append(read_into(*args)))
    with stages.use("a", prefetch="b") as a:
        pass
    with stages.use("b") as b:
        assert b[3].tolist() == [1] * 4
    assert len(reads) == 2
    for tensor in a + b:
        with pytest.raises(RuntimeError, match="freed when its stage's block ended"):
            tensor.sum()


def test_views_that_overlap_across_stages_share_their_storage():
    base = torch.arange(8.0)
    stages = jc.Stages({"a": base[:4], "b": base[2:6], "c": base[6:]})
    assert jc.report(stages).host_bytes == base.nbytes
    with stages.use("a", "b") as (a, b):
        assert jc.report(stages).host_bytes == base.nbytes + 24
        a[2] = -1
        assert b.tolist() == [-1, 3, 4, 5]


def test_keys_that_print_alike_stay_apart():
    scales = {torch.nn.ReLU(): torch.full((1,), i) for i in range(3)}
    with jc.Stages({"a": scales}).use("a") as staged:
        assert [scale.item() for scale in staged.values()] == [0, 1, 2]


def test_donating_a_stage_does_not_harm_the_next_use():
    stages = three()
    for _ in range(2):
        with stages.use("c") as c:
            assert jax.jit(lambda c: [x + 1 for x in c], donate_argnums=0)(c)[0][0] == 3


def test_a_stage_that_is_used_on_the_host_is_not_deleted():
    host = jc.offload(jnp.ones(1)).sharding
    stages = jc.Stages({"a": jnp.ones(3)}, onload_device=host)
    for _ in range(2):
        with stages.use("a") as a:
            assert np.asarray(a).sum() == 3


def test_an_error_in_a_prefetch_is_raised_at_its_use(monkeypatch):
    stages = jc.Stages({"a": None, "b": np.ones(2)}, "disk")
    with monkeypatch.context() as patch:
        patch.setattr(Extent, "read_into", lambda *_: 1 / 0)
        with stages.use("a", prefetch="b"):
            pass
        with pytest.raises(ZeroDivisionError), stages.use("b"):
            pass
    with stages.use("b") as b:
        assert b.tolist() == [1, 1]


def test_bad_requests_are_refused():
    stages = three()
    with pytest.raises(KeyError, match=r"no stage 'd', only \('a', 'b', 'c'\)"):
        stages.use("a", prefetch="d").__enter__()
    with stages.use("a"), pytest.raises(RuntimeError, match="in use"):
        stages.close()
    stages.close()
    with pytest.raises(RuntimeError, match="closed"):
        stages.use("a").__enter__()
