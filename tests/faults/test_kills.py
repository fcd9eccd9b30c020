"""A kill runs no cleanup, so it leaves a folder as a copy made at that moment finds it."""

import errno
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxcache as jc
from jaxcache.memory import staging
from tests.faults.subjects import contents

OLD, NEW = {"index": b"old", "a": b"old", "b": b"old"}, {"a": b"new", "c": b"new", "index": b"new"}


@pytest.fixture
def kills(tmp_path, monkeypatch):
    """Gains a copy of the folder `live` after each rename in it."""
    copies, rename, live = [], Path.rename, tmp_path / "live"
    live.mkdir()

    def rename_and_copy(source, target):
        rename(source, target)
        if live in (source.parent, target.parent):
            copies.append(shutil.copytree(live, tmp_path / str(len(copies))))

    monkeypatch.setattr(Path, "rename", rename_and_copy)
    return copies


def fill(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)


def replace(folder):
    fill(folder, OLD)
    with staging.staging_folder(folder / "index") as staged:
        fill(staged, NEW)
        staging.exchange(staged, [folder / x for x in OLD], [(staged / x, folder / x) for x in NEW])


def is_replaced(folder):
    return contents(folder) == {Path(name): data for name, data in NEW.items()}


def test_a_save_killed_between_its_renames_loses_nothing(tmp_path, kills):
    (tmp_path / "live/a").mkdir()  # which is replaced as a checkpoint is
    jc.save(tmp_path / "live/a", [jnp.ones(2)], overwrite=True)
    path = kills[0] / "a"
    assert not path.exists()
    assert jc.restore(path, [jnp.zeros(2)])[0].tolist() == [1, 1]
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jc.save(path, [jnp.zeros(2)])
    assert contents(kills[0]) == contents(tmp_path / "live")


def test_the_next_write_completes_an_exchange_killed_at_any_rename(tmp_path, kills):
    replace(tmp_path / "live")
    assert len(kills) == len(OLD) + len(NEW)
    for folder in kills:
        with (
            pytest.raises(FileExistsError, match="write again"),
            staging.staging_folder(folder / "index"),
        ):
            pass
        assert is_replaced(folder)


def test_an_exchange_that_cannot_be_undone_keeps_its_files(tmp_path, monkeypatch):
    renames = iter([Path.rename] * 4)

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *paths: next(renames, fail)(*paths))
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            replace(tmp_path)
    staging.recover(tmp_path / "index")
    assert is_replaced(tmp_path)
