import contextlib
import errno
import itertools
import os
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import interop
import jaxcache as jc
from tests.faults.subjects import MATRIX_BYTES, contents, matrices, written

NOISE = np.random.default_rng(0).random(1 << 19, np.float32)  # which Orbax cannot compress


@contextlib.contextmanager
def files_of_at_most(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def no_room(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray, lambda x: jc.offload(x, "disk")])
def test_a_failed_save_leaves_the_old_checkpoint_and_nothing_else(tmp_path, convert):
    jc.save(tmp_path / "old", {"w": jnp.ones(2)})
    before, state = contents(tmp_path), {"w": convert(NOISE), "step": 3}
    for name in "old", "new":
        with files_of_at_most(1 << 20), pytest.raises(OSError, match=f"no room to write .*{name}"):
            jc.save(tmp_path / name, state, overwrite=True)
    assert contents(tmp_path) == before


def test_a_save_replaces_only_a_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in tmp_path, tmp_path / "notes.txt":
        with pytest.raises(FileExistsError, match="is no Orbax checkpoint"):
            jc.save(path, [jnp.ones(2)], overwrite=True)
    assert contents(tmp_path) == {Path("notes.txt"): b"mine"}


@pytest.mark.parametrize("failing", range(6))
def test_a_failed_rename_puts_the_old_shards_back(tmp_path, monkeypatch, failing):
    written(tmp_path, matrices(0, 2), max_shard_size=1)
    before, rename, count = contents(tmp_path), Path.rename, itertools.count()
    monkeypatch.setattr(Path, "rename", lambda *x: (rename, no_room)[next(count) == failing](*x))
    with pytest.raises(OSError, match="no room to write"):
        interop.write_checkpoint(tmp_path, matrices(1, 2), max_shard_size=1, overwrite=True)
    assert contents(tmp_path) == before


def test_a_step_that_cannot_store_its_state_leaves_the_old_one(tmp_path, monkeypatch):
    def step(state):
        return jax.tree.map(lambda x: x + 1, state)

    run = jc.stream(step, 4 * MATRIX_BYTES, donate_argnums=0, directory=tmp_path)
    state = jc.offload(weights := matrices(0), "disk", directory=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", no_room)
        with pytest.raises(OSError, match="no room to offload"):
            run(state)
    np.testing.assert_equal(jax.device_get(jc.onload(run(state))), step(weights))


def test_a_staged_module_that_cannot_be_stored_keeps_its_changes(tmp_path, monkeypatch):
    module = torch.nn.ParameterList([torch.zeros(2)]).requires_grad_(False)
    stages = interop.module_stages({"a": module}, "disk", directory=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", no_room)
        with pytest.raises(OSError, match="no room to offload"), stages.use("a"):
            module[0].add_(1)
    for _ in range(2):
        with stages.use("a"):
            assert module[0].tolist() == [1, 1]
