import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache.memory import crowds, strided, views
from jaxcache.memory.files import File
from jaxcache.memory.threads import run_reads


@pytest.fixture
def on_disk(tmp_path):
    def write(values):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(b"odd" + values.tobytes())
        return jc.Stored(File.open(path), 3, values.shape, values.dtype, values.dtype)

    return write


def random_step(rng, x, want):
    axes = rng.permutation(want.ndim).tolist()
    match rng.integers(7):
        case 0:
            return views.transposed(x, axes), want.transpose(axes)
        case 1:
            return views.flipped(x, axes[:2]), np.flip(want, axes[:2])
        case 2:
            index = [slice(rng.integers(n // 2 + 1), None, rng.integers(1, 3)) for n in want.shape]
            return views.sliced(x, index), want[tuple(index)]
        case 3:
            shape = tuple(want.shape[axis] for axis in axes)
            return views.reshaped(x, shape), want.reshape(shape)
        case 4:
            stack = views.joined([x, views.flipped(x, [0])], (2, *want.shape))
            return stack, np.stack([want, want[::-1]])
        case 5:
            return views.elementwise(np.add, x, views.flipped(x, [0])), want + want[::-1]
    return x.astype(np.float64), want.astype(np.float64)


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_of_views_reads_as_numpys(seed, on_disk, monkeypatch):
    rng = np.random.default_rng(seed)
    for name, nbytes in ("_TILE_BYTES", 256), ("_LARGEST_TILE", 2048), ("_GAP_WORTH_SKIPPING", 24):
        monkeypatch.setattr(strided, name, nbytes)
    monkeypatch.setattr(strided, "_BLOCK_BYTES", 64)
    dtype = [np.float32, jnp.bfloat16, np.int8][seed % 3]
    want = rng.integers(0, 4, rng.integers(1, 10, rng.integers(1, 5))).astype(dtype)
    x = on_disk(want)
    for _ in range(4):
        x, want = random_step(rng, x, want)
        np.testing.assert_array_equal(x.read(), want, strict=True)
        start, stop = sorted(rng.integers(0, want.size + 1, 2))
        part = np.empty(stop - start, want.dtype)
        run_reads(x.reads(part.view(np.uint8), int(start)), 1 << 30)
        np.testing.assert_array_equal(part, want.ravel()[start:stop])


def test_a_few_columns_are_read_without_the_rest(on_disk, monkeypatch):
    want = np.arange(64 * 4096, dtype=np.float32).reshape(64, 4096)
    read_into, counts = File.read_into, []
    monkeypatch.setattr(
        File, "read_into", lambda f, b, at: counts.append(len(b)) or read_into(f, b, at)
    )
    part = views.sliced(views.transposed(on_disk(want), (1, 0)), [slice(1024, 2048)])
    np.testing.assert_array_equal(part.read(), want.T[1024:2048])
    assert sum(counts) == want.nbytes // 4


def test_equality_is_by_value_and_nan_equals_itself(on_disk):
    a, b = np.array([1, np.nan, 3], np.float32), np.array([1, np.nan, 4], np.float32)
    assert views.are_equal(on_disk(a), on_disk(a.astype(np.float16)))
    assert not views.are_equal(on_disk(a), on_disk(b))
    assert not views.are_equal(on_disk(a), on_disk(np.array([1, 2, 3], np.float32)))
    assert not views.are_equal(on_disk(a), on_disk(a[:2]))


@pytest.mark.parametrize("to", [None, 1])
def test_thousands_of_small_arrays(on_disk, monkeypatch, to):
    monkeypatch.setattr(crowds, "_RUN_BYTES", 1 << 16)
    values = np.random.default_rng(0).normal(size=(2, 1100, 5, 7)).astype(np.float32)
    sources, wanted = [], []
    for whole, stored in ((x, on_disk(x)) for x in values):
        for i in (*range(500), *range(800, 1100)):
            row = dataclasses.replace(stored.row(i), origin=stored.origin, name=f"row {i}")
            turned = views.transposed(row, (1, 0)).astype(jnp.bfloat16)
            sources.append(turned if i % 2 else row)
            wanted.append(whole[i].T.astype(jnp.bfloat16) if i % 2 else whole[i])
    device = to and jax.devices("cpu")[to]
    loaded = jc.onload(sources, to=device)
    for got, want in zip(loaded, wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(got), want, strict=True)
    assert {(x.device, x.committed) for x in loaded} == {(device or jax.devices()[0], bool(to))}


def test_the_small_array_that_overflows_is_the_one_named(on_disk):
    values = np.zeros((600, 2), np.float32)
    values[77] = 1e6
    stored = on_disk(values).astype(np.float16)
    rows = [
        dataclasses.replace(stored.row(i), origin=stored.origin, name=f"r{i}") for i in range(600)
    ]
    with pytest.raises(OverflowError, match="r77 holds"):
        jc.onload(rows)
