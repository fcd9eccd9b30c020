"""Checkpoints that change while they are read."""

import gc
import os

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import torch

import interop
import jaxcache as jc
from interop.checkpoints import torch_file
from jaxcache.memory import orbax_arrays, transfers
from jaxcache.memory.files import File
from tests.faults import subjects
from tests.faults.subjects import BUDGETS, X, chain, descriptors, matrices, written


def truncate(path, other):
    os.truncate(path, path.stat().st_size // 2)


def rewrite(path, other):
    assert other.stat().st_size == path.stat().st_size
    with path.open("r+b") as file:
        file.write(other.read_bytes())


def rename(path, other):
    other.replace(path)


@pytest.fixture
def paths(tmp_path):
    """Two checkpoints of one size. The first is old, as a clock's tick may outlast the test."""
    paths = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    for seed, path in enumerate(paths):
        written(path, matrices(seed))
    os.utime(paths[0], (0, 0))
    return paths


@pytest.mark.parametrize("change", [truncate, rewrite, rename])
def test_a_change_between_two_tokens(paths, change):
    def generate():
        model = subjects.language_model(interop.read_checkpoint(paths[0]))
        return jc.generate(model, [[3]], 6, on_token=on_token, **BUDGETS["disk"])[0]

    def on_token(row, token):
        seen.append(token)
        if len(seen) == 2:
            change(*paths)

    seen, expected = [], subjects.continuation(matrices(0), 3, 6)
    if change is rename:
        assert generate() == expected
        return
    with pytest.raises(OSError, match=r"first\.safetensors was changed or truncated"):
        generate()
    assert seen == expected[:2]


def test_a_failed_call_lets_go_of_the_file_and_the_next_one_works(paths):
    run, before = subjects.streamed(), descriptors()
    weights = interop.read_checkpoint(paths[0])
    run(weights, X)
    rewrite(*paths)
    with pytest.raises(OSError, match="was changed"):
        run(weights, X)
    del weights
    gc.collect()
    assert descriptors() <= before
    np.testing.assert_array_equal(run(interop.read_checkpoint(paths[0]), X), chain(matrices(1), X))


def before_the_call(monkeypatch, owner, name, action):
    fn = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (action(), fn(*args, **kwargs))[1])


def test_a_header_is_never_taken_from_another_safetensors_file(paths, monkeypatch):
    written(paths[1], {"x": np.ones(3)})
    before_the_call(monkeypatch, safetensors, "safe_open", lambda: rename(*paths))
    with pytest.raises(OSError, match="was replaced while it was being opened"):
        interop.read_checkpoint(paths[0])


def test_a_header_is_never_taken_from_another_torch_file(paths, monkeypatch):
    for name, path in zip("ab", paths, strict=True):
        torch.save({name: torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    before_the_call(monkeypatch, torch_file, "read_torch_file", lambda: rename(*paths))
    with pytest.raises(OSError, match="was replaced while it was being opened"):
        interop.read_checkpoint(paths[0])


def test_shards_of_two_checkpoints_are_never_mixed(tmp_path, monkeypatch):
    written(tmp_path, matrices(0, 2), max_shard_size=1)
    open_file = File.open

    def replace_and_open(path):
        if "00002-of" in path.name:
            interop.write_checkpoint(tmp_path, matrices(1, 2), max_shard_size=1, overwrite=True)
        return open_file(path)

    monkeypatch.setattr(File, "open", replace_and_open)
    with pytest.raises(OSError, match="was replaced while it was being opened"):
        interop.read_checkpoint(tmp_path)


def test_a_restore_never_mixes_two_checkpoints(tmp_path, monkeypatch):
    for value in range(2):
        jc.save(tmp_path / str(value), state := [jnp.full(2, value), jnp.full(2, value)])
    swaps = iter([("0", "2"), ("1", "0")])

    def swap():
        for old, new in swaps:
            (tmp_path / old).rename(tmp_path / new)

    monkeypatch.setattr(transfers, "_WAVE_BYTES", 1)
    before_the_call(monkeypatch, orbax_arrays, "return_freed_memory", swap)
    with pytest.raises(OSError, match="was replaced while it was being read"):
        jc.restore(tmp_path / "0", state)


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray])
def test_a_truncated_orbax_checkpoint_is_named(tmp_path, convert):
    jc.save(tmp_path / "a", state := [convert(np.random.default_rng(0).random(9999, np.float32))])
    truncate(max(tmp_path.rglob("d/*"), key=os.path.getsize), None)
    with pytest.raises(ValueError, match="a is truncated or damaged"):
        jc.restore(tmp_path / "a", state)
