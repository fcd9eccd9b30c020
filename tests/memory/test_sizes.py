import numpy as np
import pytest

from jaxcache.memory.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8GiB", 8 * 2**30),
        ("512MB", 512_000_000),
        (" 1.5 gb ", 1_500_000_000),
        (".5kib", 512),
        ("0", 0),
        ("12 B", 12),
        ("4.35MB", 4_350_000),
        (1e9, 10**9),
        (np.int64(7), 7),
    ],
)
def test_parses(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", ["", "GB", "8G", "-1MB", "1,5GB", "8 GiBs", -1, np.nan, True, []])
def test_refuses(size):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(size)


def test_a_printed_size_is_never_too_small():
    for nbytes in (2 ** np.random.default_rng(0).uniform(0, 45, 500)).astype(int).tolist():
        assert nbytes <= parse_size(format_size(nbytes)) <= nbytes * 1.1
