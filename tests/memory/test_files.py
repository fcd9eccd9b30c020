import os
import sys

import numpy as np
import pytest

from jaxcache.memory.files import File
from jaxcache.memory.uncached import UncachedReader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="direct reads are Linux's")

CONTENT = np.random.default_rng(0).integers(0, 256, 5_000_001, np.uint8)


@pytest.fixture
def path(tmp_path):
    CONTENT.tofile(tmp_path / "bytes")
    return tmp_path / "bytes"


@pytest.fixture
def never_cached(monkeypatch):
    monkeypatch.setattr(UncachedReader, "_is_cached", lambda self, offset: False)


@pytest.mark.usefixtures("never_cached")
@pytest.mark.parametrize(
    ("offset", "count"), [(0, 5_000_001), (4096, 2 << 20), (4_900_003, 99_998)]
)
def test_direct_reads_give_the_same_bytes(path, offset, count):
    file = File.open(path)
    for _ in range(3):
        file.read_into(buffer := np.zeros(count, np.uint8), offset)
        assert np.array_equal(buffer, CONTENT[offset : offset + count])
    os.truncate(path, offset + 5000)
    with pytest.raises(OSError, match="changed or truncated"):
        file.read_into(buffer, offset)


def test_only_a_range_that_was_evicted_goes_around_the_cache_and_not_for_ever(path, monkeypatch):
    with path.open("rb") as opened:
        reader, buffer = UncachedReader(opened.fileno()), np.zeros(100_000, np.uint8)
        assert [reader.read_into(buffer, 7) for _ in range(3)] == [0, 0, 0]
        monkeypatch.setattr(UncachedReader, "_is_cached", lambda self, offset: False)
        assert reader.read_into(buffer, 100_007) == 0
        assert [reader.read_into(buffer, 7) for _ in range(31)] == [100_000] * 30 + [0]
