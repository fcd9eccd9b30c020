"""Loading thousands of small arrays, for which Python's time for each is all that counts."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.lib.stride_tricks import sliding_window_view

from jaxcache.memory.buffers import allocate, cast_into
from jaxcache.memory.stored import PLAIN, Stored

_LARGEST_MEMBER = 32 << 10
# `device_put` takes 14 µs an array. A compiled function takes 3 µs, and 10 ms to compile.
_SMALLEST_CROWD = 512
_ARRAYS_PER_CALL = 8
_RUN_BYTES = 1 << 20


def load_crowds(
    sources: Sequence[Stored],
    shardings: Sequence[Sharding | None],
    on_moved: Callable[[int], object],
) -> dict[int, jax.Array]:
    """By position, those of `sources` that are small and have many like them, as JAX arrays."""
    if len(sources) < _SMALLEST_CROWD or not jax.sharding.get_abstract_mesh().empty:
        return {}
    alike: defaultdict[Any, list[int]] = defaultdict(list)
    for i, (x, sharding) in enumerate(zip(sources, shardings, strict=True)):
        alike[x.shape, x.strides, x.dtype, x.encoding, id(x.origin), sharding].append(i)
    crowds = [
        members
        for members in alike.values()
        if len(members) >= _SMALLEST_CROWD and _may_join(sources[members[0]], shardings[members[0]])
    ]
    loaded: dict[int, jax.Array] = {}
    for data, offsets in _runs(sources, crowds):
        for number, starts in offsets.items():
            first = crowds[number][0]
            values = _stack([sources[i] for i in starts], data, list(starts.values()))
            loaded.update(zip(starts, _put(list(values), shardings[first]), strict=False))
            on_moved(values.nbytes)
    return loaded


def _may_join(x: Stored, sharding: Sharding | None) -> bool:
    if sharding is not None and (sharding.num_devices > 1 or sharding.memory_kind != "device"):
        return False
    is_small = x.ndim > 0 and 0 < max(x.layout.high, x.nbytes) <= _LARGEST_MEMBER
    return x.origin == PLAIN and is_small and x.layout.low == 0


def _runs(
    sources: Sequence[Stored], crowds: list[list[int]]
) -> Iterator[tuple[np.ndarray, dict[int, dict[int, int]]]]:
    """Bytes that are read at once, and for each crowd, where its members start in them."""
    places: defaultdict[Any, list[tuple[int, int, int, int]]] = defaultdict(list)
    for number, members in enumerate(crowds):
        span = sources[members[0]].layout.high
        for i in members:
            places[sources[i].storage].append((sources[i].offset, span, number, i))
    data, used = allocate(2 * _RUN_BYTES), 0
    offsets: defaultdict[int, dict[int, int]] = defaultdict(dict)

    def read(storage: Any, start: int, stop: int, at: int) -> int:
        storage.read_into(data[at : at + stop - start], start)
        return at + stop - start

    for storage, entries in places.items():
        entries.sort()
        start = stop = entries[0][0]
        for offset, span, number, i in entries:
            if offset > stop + _LARGEST_MEMBER or used + stop - start >= _RUN_BYTES:
                used = read(storage, start, stop, used)
                start = stop = offset
                if used >= _RUN_BYTES:
                    yield data, offsets
                    used, offsets = 0, defaultdict(dict)
            offsets[number][i] = used + offset - start
            stop = max(stop, offset + span)
        used = read(storage, start, stop, used)
    yield data, offsets


def _stack(members: list[Stored], data: np.ndarray, starts: list[int]) -> np.ndarray:
    x, layout = members[0], members[0].layout
    rows = sliding_window_view(data, layout.high)[starts]
    shape = (len(rows), *x.shape)
    values = np.ndarray(shape, x.encoding, rows, 0, (layout.high, *layout.strides))
    if layout.is_row_major and x.dtype == x.encoding:
        return values
    try:
        cast_into(stack := np.empty(shape, x.dtype), values, x.name)
    except OverflowError:
        for member in members:
            member.read()  # so that the right one is named
        raise
    return stack


def _put(values: list[np.ndarray], sharding: Sharding | None) -> list[jax.Array]:
    put = _putter(sharding)
    values += values[:1] * (-len(values) % _ARRAYS_PER_CALL)
    starts = range(0, len(values), _ARRAYS_PER_CALL)
    return [array for i in starts for array in put(*values[i : i + _ARRAYS_PER_CALL])]


@functools.lru_cache(64)
def _putter(sharding: Sharding | None) -> Callable[..., Any]:
    def put_arrays(*arrays: jax.Array) -> Any:
        return arrays

    return jax.jit(put_arrays, out_shardings=sharding)
