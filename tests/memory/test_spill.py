import errno
import gc
import os
import resource
import signal
import stat
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxcache as jc


def open_in(folder):
    """The status of each file in `folder` that this process has open."""
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    found = [os.stat(x) for x in links if os.path.exists(x) and str(folder) in os.readlink(x)]
    return list({status.st_ino: status for status in found}.values())


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_spill_file_has_no_name_and_goes_with_its_arrays(tmp_path):
    gc.collect()
    before = psutil.Process().num_fds()
    parked = [jc.offload(np.full(3, i), "disk", directory=tmp_path / "new") for i in range(2000)]
    assert list((tmp_path / "new").iterdir()) == []
    assert before < psutil.Process().num_fds() <= before + 2
    assert [x[0] for x in jc.onload(parked)] == list(range(2000))
    del parked
    assert psutil.Process().num_fds() == before


@on_linux
def test_the_file_is_private_and_each_array_gives_its_room_back(tmp_path):
    parked = jc.offload(
        [np.ones(1 << 20), jnp.ones(1 << 20), np.ones(5)], "disk", directory=tmp_path
    )
    (status,) = open_in(tmp_path)
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_blocks * 512 > 12 << 20
    del parked[:2]
    assert open_in(tmp_path)[0].st_blocks * 512 < 1 << 20
    assert jc.onload(parked)[0].tolist() == [1] * 5


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_cannot_take_the_bytes_away(tmp_path):
    parked = jc.offload(np.ones(10_000), "disk", directory=tmp_path)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reading, 1)
        del parked
        jc.offload(np.zeros(10_000), "disk", directory=tmp_path)
        os._exit(0)
    later = jc.offload(np.ones(10_000), "disk", directory=tmp_path)
    os.write(writing, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reading), os.close(writing)
    assert np.asarray(parked).all()
    assert np.asarray(later).all()


@pytest.fixture
def small_disk():
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.usefixtures("small_disk")
@pytest.mark.parametrize("park", [jc.offload, jc.pack])
def test_a_full_disk_is_named_and_loses_nothing(park, tmp_path):
    earlier = park(np.arange(5), "disk", directory=tmp_path)
    value = [jnp.ones(10), np.ones(9 << 20)]
    with pytest.raises(OSError, match=r"no room to offload .* JAXCACHE_DIR") as failure:
        park(value, "disk", directory=tmp_path)
    assert failure.value.errno == errno.EFBIG
    assert all(x.all() for x in value)
    assert jc.onload(earlier).tolist() == [0, 1, 2, 3, 4]
    assert jc.onload(park(value[0], "disk", directory=tmp_path)).sum() == 10


def test_a_process_that_ends_with_arrays_on_disk_can_read_them_to_the_last_and_says_nothing():
    code = """
import atexit
atexit.register(lambda: print(jax.kept.read()))
import jax, jaxcache
jax.kept = jaxcache.offload(jax.numpy.ones(2), "disk")
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (ended.stdout, ended.stderr) == (b"[1. 1.]\n", b"")


@on_linux
def test_garbage_in_a_cycle_frees_nothing_in_a_file_that_took_its_descriptor(tmp_path, monkeypatch):
    (path := tmp_path / "mine").write_bytes(content := b"x" * 9000)
    taken = []
    with path.open("r+b") as mine:
        # The collector closes a file before it runs `__del__`, and a thread may open one between.
        with monkeypatch.context() as patch:
            patch.setattr(os, "close", lambda number: taken.append(os.dup2(mine.fileno(), number)))
            cycle = [jc.offload(np.ones(1000), "disk", directory=tmp_path)]
        cycle.append(cycle)
        del cycle
        gc.collect()
    assert [os.close(number) for number in taken]
    assert path.read_bytes() == content


@on_linux
def test_a_file_remembers_no_reads_of_arrays_that_are_gone(tmp_path):
    parked = jc.offload([np.ones(9000 + i) for i in range(9)], "disk", directory=tmp_path)
    jc.onload(parked)
    history = parked[0].storage._file.reader._uncached._direct_reads_left
    del parked[1::2]
    assert len(history) == 5
