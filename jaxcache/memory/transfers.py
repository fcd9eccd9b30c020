"""Putting JAX arrays, and stored ones, on devices and their hosts."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend.core import primitives
from jax.sharding import Sharding, make_single_device_sharding

from jaxcache.memory import views
from jaxcache.memory.buffers import Memory, allocate_each, as_bytes
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.crowds import load_crowds
from jaxcache.memory.frameworks import Span
from jaxcache.memory.jax_arrays import (
    device_layout,
    is_key,
    is_plain,
    is_wide,
    keeping_width,
    put_on,
)
from jaxcache.memory.stored import Origin, Stored, Tier, is_split, local_shards
from jaxcache.memory.threads import read_spans, run_reads
from jaxcache.memory.tiers import (
    a_device,
    default_sharding,
    is_host,
    outside_any_mesh,
    target_sharding,
)

# Up to this size a transfer costs mostly its overhead.
SMALL_BYTES = 512 << 10
# `device_put` takes 15 µs an array, and a compiled copy 2 µs. So a list of shapes is compiled once
# it has brought this many arrays, in one call or in several.
_WORTH_COMPILING = 32
# Stored arrays are read this much at a time, while the ones before are on their way.
_WAVE_BYTES = 128 << 20


def transfer(arrays: Sequence[Any], tier: Tier, default: Sharding | None = None) -> list[Any]:
    """JAX arrays in `tier` of the devices that they are on, or of any `default` if uncommitted.

    One that goes to the host keeps nothing in common with its source.
    """
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for i, array in enumerate(arrays):
        groups[array.sharding, array.committed].append(i)
    results = list(arrays)
    for (source, _), members in groups.items():
        target = target_sharding(arrays[members[0]], tier, default or source)
        if is_host(source) != (tier == "host"):
            assert target is not None
            with keeping_width(any(map(is_wide, {arrays[i].dtype for i in members}))):
                copies = _copy([arrays[i] for i in members], target)
            for i, array in zip(members, copies, strict=True):
                results[i] = array
    return results


def put(arrays: Sequence[Any], sharding: Sharding) -> list[Any]:
    """`jax.device_put`, which by itself drops an array's own layout (jax 0.10.2)."""
    targets = [_with_layout(sharding, device_layout(array)) for array in arrays]
    if sharding.is_fully_addressable:
        return put_on(list(arrays), targets)
    # It also refuses keys that span processes.
    data = [jax.random.key_data(x) if is_key(x.dtype) else x for x in arrays]
    return [
        jax.random.wrap_key_data(moved, dtype=x.dtype) if is_key(x.dtype) else moved
        for x, moved in zip(arrays, put_on(data, targets), strict=True)
    ]


@without_collecting()
def load(
    sources: Sequence[Stored],
    shardings: Sequence[Sharding | None],
    on_moved: Callable[[int], object] = lambda nbytes: None,
) -> list[Any]:
    """Stored arrays as JAX arrays with the given shardings, read by several threads."""
    sources = _as_jax_reads_them(sources)
    results = load_crowds(sources, shardings, on_moved)
    rest = [i for i in range(len(sources)) if i not in results]
    local = {i: local_part(sources[i], shardings[i]) for i in rest}
    in_flight: list[Any] = []
    for wave in (rest[part] for part in waves(list(local.values()))):
        sizes = [local[i].nbytes for i in wave]
        buffers = dict(zip(wave, allocate_each(sizes), strict=True))
        run_reads([read for i in wave for read in local[i].reads(buffers[i])], sum(sizes))
        jax.block_until_ready(in_flight)
        with keeping_width(any(local[i].origin.is_wide for i in wave)):
            in_flight = adopt([(local[i], buffers[i], shardings[i]) for i in wave])
        results.update(zip(wave, in_flight, strict=True))
        on_moved(sum(sizes))
    return [results[i] for i in range(len(sources))]


def local_part(source: Stored, sharding: Sharding | None) -> Stored:
    """`source`, or only this process's shards of it if the others are not needed here."""
    if sharding is None or not is_split(sharding) or not views.is_worth_slicing(source):
        return source
    if source.origin.key_dtype is not None or is_split(source.origin.sharding):
        return source
    indices: Any = sharding.addressable_devices_indices_map(source.shape)
    holders = local_shards(sharding, source.shape)
    shards = [views.sliced(source, indices[devices[0]]) for devices in holders]
    origin = dataclasses.replace(source.origin, framework=None, sharding=sharding)
    stacked = views.joined(shards, (len(shards), *shards[0].shape))
    return dataclasses.replace(stacked, shape=source.shape, origin=origin)


def adopt(reads: Sequence[tuple[Stored, np.ndarray, Sharding | None]]) -> list[Any]:
    """Each buffer, which a `Stored` was read into, as a JAX array. On CPU it shares that memory."""
    values, targets = [], []
    for source, buffer, sharding in reads:
        origin = source.origin
        if sharding is None and origin.device_layout is not None:
            sharding = default_sharding()
        values.append(_assemble(source, source.view(buffer), sharding))
        targets.append(_with_layout(sharding, origin.device_layout))
    arrays = jax.device_put(values, targets)
    return [_restore(read[0].origin, x) for read, x in zip(reads, arrays, strict=True)]


def _restore(origin: Origin, array: jax.Array) -> jax.Array:
    """Gives `array`, made from the stored bytes, its original type."""
    if origin.key_dtype is not None:
        return jax.random.wrap_key_data(array, dtype=origin.key_dtype)
    if not origin.weak_type:
        return array
    with outside_any_mesh():
        source = transfer([array], "device")[0] if is_host(array.sharding) else array
        weak = primitives.convert_element_type_p.bind(
            source, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return jax.device_put(weak, array.sharding) if is_host(array.sharding) else weak


def _assemble(source: Stored, values: np.ndarray, sharding: Sharding | None) -> Any:
    """`values`, in a form that `device_put` takes without asking other processes for theirs."""
    home = source.origin.sharding
    if home is not None and is_split(home):
        shards = [
            jax.device_put(shard, make_single_device_sharding(device, memory_kind=home.memory_kind))
            for shard, devices in zip(values, local_shards(home, source.shape), strict=True)
            for device in devices
        ]
        shape = (*source.shape, *source.encoding.shape)
        return jax.make_array_from_single_device_arrays(shape, home, shards)
    if sharding is not None and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    return values


def as_jax_reads_it(array: Stored) -> Stored:
    """`array` with the dtype that JAX gives it: 64-bit types narrow unless x64 is on."""
    if array.origin.key_dtype is not None:
        return array
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return array if dtype == array.dtype else array.astype(dtype)


def _as_jax_reads_them(arrays: Sequence[Stored]) -> list[Stored]:
    one_of_each = {array.dtype: array for array in arrays}
    changing = {dtype for dtype, x in one_of_each.items() if as_jax_reads_it(x) is not x}
    return [
        as_jax_reads_it(x) if x.dtype in changing and not x.origin.is_wide else x for x in arrays
    ]


def _copy(arrays: list[Any], target: Sharding) -> list[Any]:
    """Copies of arrays that have one sharding."""
    on_cpu = a_device(target).platform == "cpu"
    is_local = arrays[0].sharding.device_set == target.addressable_devices == target.device_set
    small: list[int] = []
    large: list[int] = []
    rest: list[int] = []
    for i, array in enumerate(arrays):
        if not (is_local and is_plain(array)):
            rest.append(i)
        elif array.aval.size * array.dtype.itemsize <= SMALL_BYTES or not on_cpu:
            small.append(i)
        else:
            (large if target.num_devices == 1 and not array.weak_type else rest).append(i)
    if not _is_worth_compiling([arrays[i] for i in small], target):
        small, rest = [], rest + small
    copies = [
        *(_copier(target)(*[arrays[i] for i in small]) if small else ()),
        *(_copy_on_cpu([arrays[i] for i in large], target) if large else ()),
        *(put([arrays[i] for i in rest], target) if rest else ()),
    ]
    if on_cpu and is_host(target):  # A source may share its memory with a NumPy array.
        jax.block_until_ready(copies)
    results = list(arrays)
    for i, copy in zip((*small, *large, *rest), copies, strict=True):
        results[i] = copy
    return results


def _is_worth_compiling(arrays: list[Any], target: Sharding) -> bool:
    if not jax.sharding.get_abstract_mesh().empty:  # under which jit takes only arrays on that mesh
        return False
    return len(arrays) * next(_calls(tuple([x.aval for x in arrays]), target)) >= _WORTH_COMPILING


@functools.lru_cache(256)
def _calls(avals: tuple[Any, ...], target: Sharding) -> Iterator[int]:
    return itertools.count(1)


@functools.lru_cache(64)
def _copier(target: Sharding) -> Callable[..., Any]:
    space = jax.memory.Space.Host if is_host(target) else jax.memory.Space.Device

    def copy_arrays(*arrays: jax.Array) -> Any:
        return jax.device_put(arrays, space)

    return jax.jit(copy_arrays, out_shardings=target)


def _copy_on_cpu(arrays: list[Any], target: Sharding) -> list[Any]:
    """XLA's CPU client would copy in one thread, into pages of 4 KiB that each fault."""
    values = list(map(np.asarray, arrays))
    if is_host(target):
        buffers = allocate_each([view.nbytes for view in values])
        read_spans([Span(Memory(as_bytes(view)), 0, view.nbytes) for view in values], buffers)
        pairs = zip(values, buffers, strict=True)
        values = [buffer.view(view.dtype).reshape(view.shape) for view, buffer in pairs]
    # The way back is no copy at all: XLA never writes to memory that two arrays share.
    return jax.device_put(values, target)


def _with_layout(sharding: Sharding | None, layout: Any) -> Any:
    return sharding if layout is None else Format(layout, sharding)


def waves(arrays: Sequence[Any]) -> Iterator[slice]:
    """Runs of `arrays` that are large enough to move fast, and small enough to hold."""
    first = total = 0
    for i, array in enumerate(arrays):
        nbytes = array.size * array.dtype.itemsize
        if total and total + nbytes > _WAVE_BYTES:
            yield slice(first, i)
            first, total = i, 0
        total += nbytes
    if arrays:
        yield slice(first, len(arrays))
