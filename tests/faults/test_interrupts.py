"""A real SIGINT, at seeded points of each piece of work."""

import contextlib
import os
import random
import signal
import sys
import threading
from concurrent import futures
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import interop
import jaxcache as jc
from jaxcache import kv
from jaxcache.memory import threads, transfers
from jaxcache.memory.files import File
from jaxcache.memory.interrupts import uninterrupted
from jaxcache.streaming.staged_runner import StagedRunner
from tests.faults import subjects
from tests.faults.subjects import BUDGETS, MATRIX_BYTES, X, chain, contents, matrices
from tests.values import each_tier

WATCHED = (*jc.__path__, *interop.__path__, *futures.__path__, threading.__file__)


def interrupt(work, point):
    """Runs `work` with a Ctrl-C at that `point`, if any. Returns how many points it passed.

    The points are those at which Python looks for signals: a function's start, and a C call's end.
    """
    passed, lost = 0, []

    def count(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(WATCHED):
            passed += 1
            if passed == point:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    hook, sys.unraisablehook = sys.unraisablehook, lambda error: lost.append(error.exc_type)
    try:
        sys.setprofile(count)
        work()
    except KeyboardInterrupt:
        pass
    else:  # Python drops what a finalizer raises.
        assert point is None or passed < point or lost
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    assert set(lost) <= {KeyboardInterrupt}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return passed


def points(work, count):
    total = interrupt(work, None)
    return random.Random(0).sample(range(1, total + 1), min(count, total))


@pytest.fixture(autouse=True)
def default_handler():
    """A process that a shell starts in the background ignores SIGINT."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("presses", [1, 2])
def test_one_interrupt_waits_and_a_second_does_not(presses):
    survived = []

    def press():
        with uninterrupted():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
                survived.append(True)

    with pytest.raises(KeyboardInterrupt):
        press()
    assert survived == [True]


def test_a_handler_that_raises_nothing_stops_nothing(tmp_path):
    seen = []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    jc.save(tmp_path / "a", [jnp.ones(2)], on_saved=lambda _: signal.raise_signal(signal.SIGINT))
    assert seen == [signal.SIGINT]
    assert jc.restore(tmp_path / "a", [jnp.zeros(2)])[0].tolist() == [1, 1]


def test_a_load_leaves_no_thread_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "PIECE_BYTES", MATRIX_BYTES)
    subjects.written(tmp_path, weights := matrices(0))
    before = threading.active_count()

    def load():
        return jc.onload(interop.read_checkpoint(tmp_path))

    for point in points(load, 200):
        interrupt(load, point)
        assert threading.active_count() <= before
    np.testing.assert_equal(jax.device_get(load()), weights)


def test_a_stream_works_again_and_on_other_weights():
    run, (first, second) = subjects.streamed(), map(matrices, range(2))
    parked = jc.offload([first, second], "disk")
    run(parked[0], X)
    for point in points(lambda: run(parked[0], X), 150):
        interrupt(lambda: run(parked[0], X), point)
        np.testing.assert_array_equal(run(parked[1], X), chain(second, X))


def test_an_interrupt_while_static_fields_are_compared_is_no_other_error():
    @jax.tree_util.register_static
    class Config:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(ValueError, match="checking equality"):  # or the workaround can go
        _ = jax.tree.structure(Config()) == jax.tree.structure(Config())
    run = jc.stream(lambda config: 0)
    run(Config())
    with pytest.raises(KeyboardInterrupt):
        run(Config())


def test_a_call_from_disk_stops_at_the_next_stage(monkeypatch):
    computed, compute = [], StagedRunner.compute

    def compute_and_press(*args):
        computed.append(compute(*args))
        if len(computed) == 1:
            signal.raise_signal(signal.SIGINT)
        return computed[-1]

    monkeypatch.setattr(StagedRunner, "compute", compute_and_press)
    with pytest.raises(KeyboardInterrupt):
        subjects.streamed()(jc.offload(matrices(0), "disk"), X)
    assert len(computed) == 1


def test_a_module_is_updated_wholly_or_not_at_all():
    def count(model):
        for variable in model:
            variable[...] += 1

    run = jc.stream(count, 10 * MATRIX_BYTES, donate_argnums=0)
    model = nnx.List([nnx.Variable(jnp.zeros((128, 128))) for _ in range(3)])
    model[2] = jc.offload(model[2], "disk")
    run(model)
    for point in points(lambda: run(model), 60):
        interrupt(lambda: run(model), point)
        assert len({np.asarray(x)[0, 0] for x in jax.tree.leaves(model)}) == 1


@each_tier
def test_a_model_works_again_after_its_trace_compile_load_or_decode(tier, tmp_path, monkeypatch):
    model = subjects.language_model(subjects.written(tmp_path, weights := matrices(0)))

    def generate():
        return jc.generate(model, [[3]], 4, **BUDGETS[tier])

    def pressing(fn):
        once = iter([signal.SIGINT])

        def call(*args, **kwargs):
            for number in once:
                signal.pthread_kill(threading.main_thread().ident, number)
            return fn(*args, **kwargs)

        return call

    for owner, name in (kv, "attend"), (jax.stages.Lowered, "compile"), (File, "read_into"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, pressing(getattr(owner, name)))
            with pytest.raises(KeyboardInterrupt):
                generate()
    generate()
    for point in points(generate, 20):
        interrupt(generate, point)
        assert generate() == [subjects.continuation(weights, 3, 4)]


@each_tier
def test_stages_keep_their_values_and_free_the_device(tier):
    stages = jc.Stages({name: [jnp.full(2, i) for i in range(3)] for name in "ab"}, tier)

    def use():
        with stages.use("a", prefetch="b") as a:
            assert [x.tolist() for x in a] == [[0, 0], [1, 1], [2, 2]]
        with stages.use("b"):
            pass

    use()
    for point in points(use, 200):
        interrupt(use, point)
        use()
        assert jc.report(stages).device_bytes == 0
    stages.close()


@each_tier
def test_staged_modules_keep_their_changes(tier):
    modules = {name: torch.nn.ParameterList([torch.zeros(2), torch.zeros(3)]) for name in "ab"}
    stages, changes = interop.module_stages(modules, tier), []

    def use():
        with stages.use("a", prefetch="b") as a, torch.no_grad():
            changes.append([x.add_(1).sum() for x in a])

    for point in points(use, 300):
        interrupt(use, point)
        with stages.use("a", "b") as (a, b):
            assert torch.cat([*a, *b]).tolist() == [len(changes)] * 5 + [0] * 5
    stages.close()


def test_a_cache_can_be_read_again():
    cache = jc.IntermediatesCache.from_dataloader([{"x": np.full(2, i)} for i in range(3)])

    def read():
        with contextlib.closing(cache.iter()) as batches:
            return [batch["x"][0] for batch in batches]

    for point in points(read, 200):
        interrupt(read, point)
    assert read() == [0, 1, 2]


def test_a_write_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def write(value):
        arrays = {name: np.full(2, value) for name in "ab"}
        interop.write_checkpoint(tmp_path, arrays, max_shard_size=1, overwrite=True)

    whole = [write(value) or contents(tmp_path) for value in range(2)]
    for point in points(lambda: write(0), 500):
        write(0)
        interrupt(lambda: write(1), point)
        assert contents(tmp_path) in whole


def test_a_save_stops_early_and_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "_WAVE_BYTES", 1)
    jc.save(tmp_path / "a", [jnp.ones(2)])
    before, saved = contents(tmp_path), []

    def press(nbytes):
        saved.append(nbytes)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        jc.save(tmp_path / "a", [jnp.ones(2), jnp.ones(3), X], overwrite=True, on_saved=press)
    assert saved == [8]
    assert contents(tmp_path) == before


def test_a_save_that_has_begun_to_rename_finishes(tmp_path, monkeypatch):
    jc.save(tmp_path / "a", [jnp.zeros(2)])
    rename = Path.rename

    def rename_and_press(source, target):
        rename(source, target)
        if source == tmp_path / "a":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "rename", rename_and_press)
    with pytest.raises(KeyboardInterrupt):
        jc.save(tmp_path / "a", [jnp.ones(2)], overwrite=True)
    assert os.listdir(tmp_path) == ["a"]
    assert jc.restore(tmp_path / "a", [jnp.zeros(2)])[0].tolist() == [1, 1]
