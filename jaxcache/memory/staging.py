"""Making a target appear whole or not at all."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcache.memory.interrupts import uninterrupted

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

_JOURNAL = "renames.json"  # exists for as long as an `exchange` is under way


def staging_path(target: Path) -> Path:
    """The folder that `staging_folder` yields."""
    tag = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    return target.parent / f".jaxcache-{tag}.partial" / "new"


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """An empty folder on the file system of `target`, from which finished files are renamed.

    It is removed at the end. After a kill, the next write to the same target removes it. If the
    kill cut an `exchange` short, call `recover` before looking at the target, or this raises.
    """
    with naming_a_full_disk(target), _claimed(target) as staged:
        if _finish_exchange(staged):  # which outdates what the caller knows of the target
            raise FileExistsError(
                f"a killed write to {target} has now been completed: write again to replace it"
            )
        staged.with_name(_JOURNAL).unlink(missing_ok=True)
        for stale in staged.parent.iterdir():
            shutil.rmtree(stale)
        staged.mkdir()
        yield staged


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

    The `new` ones come from `staged`, a `staging_folder`, and all the others lie beside its target.
    What was taken away is removed with `staged`. After a kill, `recover` does the rest.
    """
    names = [path.name for path in old], [(source.name, target.name) for source, target in new]
    journal, done = staged.with_name(_JOURNAL), []
    staged.with_name("old").mkdir()
    journal.write_text(json.dumps(names))
    with uninterrupted():
        try:
            for source, target in _renames(staged, *names):
                source.rename(target)
                done.append((source, target))
        except OSError:
            for source, target in reversed(done):
                target.rename(source)
            journal.unlink()
            raise
        journal.unlink()


def is_cut_short(staged: Path) -> bool:
    """Whether an `exchange` has taken something away and not ended: here are the only copies."""
    return staged.with_name(_JOURNAL).exists() and any(staged.with_name("old").glob("*"))


def recover(target: Path) -> None:
    """Completes the `exchange` for `target` that a kill cut short, if there is one."""
    if is_cut_short(staging_path(target)):
        with _claimed(target) as staged:
            _finish_exchange(staged)


def _finish_exchange(staged: Path) -> bool:
    """Returns whether there was one to finish. Its new files were complete before it began."""
    if not is_cut_short(staged):
        return False
    journal = staged.with_name(_JOURNAL)
    for source, target in _renames(staged, *json.loads(journal.read_text())):
        if os.path.lexists(source) and not os.path.lexists(target):
            source.rename(target)
    journal.unlink()
    return True


def _renames(
    staged: Path, old: Sequence[str], new: Sequence[Sequence[str]]
) -> list[tuple[Path, Path]]:
    home, aside = staged.parent.parent, staged.with_name("old")
    return [(home / x, aside / x) for x in old] + [(staged / a, home / b) for a, b in new]


@contextlib.contextmanager
def _claimed(target: Path) -> Iterator[Path]:
    """Yields the `staging_path`, with the folder around it locked, and removed at the end."""
    staged = staging_path(target)
    with contextlib.ExitStack() as stack:
        try:
            with uninterrupted():
                staged.parent.mkdir(parents=True, exist_ok=True)
                lock = os.open(staged.parent, os.O_RDONLY | os.O_NOFOLLOW)
                stack.callback(os.close, lock)
                _lock(lock, staged.parent, target)
                stack.callback(_remove, staged)
            yield staged
        finally:
            with uninterrupted():
                stack.close()


def _remove(staged: Path) -> None:
    if not is_cut_short(staged):
        shutil.rmtree(staged.parent, ignore_errors=True)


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
