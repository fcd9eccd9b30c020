"""Making a target appear whole or not at all."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """An empty folder on the file system of `target`, from which finished files are renamed.

    It is removed at the end. After a kill, the next write to the same target removes it.
    """
    tag = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    folder = target.parent / f".jaxcache-{tag}.partial"
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is writing {target}") from None
        try:
            for stale in folder.iterdir():
                shutil.rmtree(stale)
            (folder / "new").mkdir()
            yield folder / "new"
        except (OSError, ValueError) as error:
            # Orbax's store gives only the text of the system's error.
            for code in errno.ENOSPC, errno.EDQUOT, errno.EFBIG:
                if os.strerror(code) in str(error):
                    raise OSError(code, f"no room to write {target}") from None
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)


def replace_folder(staged: Path, target: Path) -> None:
    """Puts `staged`, a `staging_folder` or one in it, in the place of `target`."""
    if not target.exists():
        staged.rename(target)
        return
    old = target.rename(staged.with_name("old"))
    try:
        staged.rename(target)
    except BaseException:
        old.rename(target)
        raise
