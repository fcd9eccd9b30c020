"""Making a target appear whole or not at all."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcache.memory.interrupts import uninterrupted

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def staging_path(target: Path) -> Path:
    """The folder that `staging_folder` yields."""
    tag = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    return target.parent / f".jaxcache-{tag}.partial" / "new"


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """An empty folder on the file system of `target`, from which finished files are renamed.

    It is removed at the end. After a kill, the next write to the same target removes it.
    """
    staged = staging_path(target)
    with naming_a_full_disk(target), contextlib.ExitStack() as stack:
        try:
            with uninterrupted():
                staged.parent.mkdir(parents=True, exist_ok=True)
                stack.callback(
                    os.close, lock := os.open(staged.parent, os.O_RDONLY | os.O_NOFOLLOW)
                )
                _lock(lock, staged.parent, target)
                stack.callback(shutil.rmtree, staged.parent, ignore_errors=True)
            for stale in staged.parent.iterdir():
                shutil.rmtree(stale)
            staged.mkdir()
            yield staged
        finally:
            with uninterrupted():
                stack.close()


@contextlib.contextmanager
def naming_a_full_disk(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        for code in NO_ROOM:  # Orbax's store gives only the text of the system's error.
            if os.strerror(code) in str(error):
                raise OSError(code, f"no room to write {target}") from None
        raise


def exchange(staged: Path, old: Sequence[Path], new: Sequence[tuple[Path, Path]]) -> None:
    """Takes the `old` paths away, then renames the `new` ones, in order. A failure undoes it all.

    What was taken away is removed with `staged`, a `staging_folder`.
    """
    (aside := staged.with_name("old")).mkdir()
    with uninterrupted(), contextlib.ExitStack() as undo:
        for source, target in [*((path, aside / path.name) for path in old), *new]:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def _lock(descriptor: int, folder: Path, target: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The writer before may have removed the folder between its opening and its locking.
        is_ours = os.path.samestat(os.fstat(descriptor), folder.stat())
    except (BlockingIOError, FileNotFoundError):
        is_ours = False
    except OSError:  # a file system without locks
        is_ours = True
    if not is_ours:
        raise FileExistsError(f"another process is writing {target}")
