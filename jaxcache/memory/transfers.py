"""Putting JAX arrays, and stored ones, on devices and their hosts."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxcache.memory.buffers import allocate_each
from jaxcache.memory.jax_arrays import device_layout, is_key, is_plain, origin_of, values_of
from jaxcache.memory.numpy_arrays import NUMPY
from jaxcache.memory.stored import Stored, Tier, is_split, local_shards
from jaxcache.memory.threads import run_reads
from jaxcache.memory.tiers import a_device, default_sharding, is_host, target_sharding

# Up to this size a transfer costs mostly its overhead.
SMALL_BYTES = 1 << 20
# `device_put` takes 15 µs an array, and a compiled copy 2 µs, after 250 µs to compile.
_WORTH_COMPILING = 32
# Stored arrays are read this much at a time, while the ones before are on their way.
_WAVE_BYTES = 128 << 20


def transfer(arrays: Sequence[Any], tier: Tier, default: Sharding | None = None) -> list[Any]:
    """JAX arrays in `tier` of the devices that they are on, or of `default` if uncommitted.

    Those that lie in the other tier keep nothing in common with their source.
    """
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for i, array in enumerate(arrays):
        groups[array.sharding, array.committed].append(i)
    results = list(arrays)
    for (source, _), members in groups.items():
        target = target_sharding(arrays[members[0]], tier, default)
        if is_host(source) != (tier == "host"):
            assert target is not None
            for i, array in zip(members, _copy([arrays[i] for i in members], target), strict=True):
                results[i] = array
    return results


def put(arrays: Sequence[Any], sharding: Sharding) -> list[Any]:
    """`jax.device_put`, which by itself drops an array's own layout (jax 0.10.2)."""
    targets = [_with_layout(sharding, device_layout(array)) for array in arrays]
    if sharding.is_fully_addressable:
        return jax.device_put(list(arrays), targets)
    # It also refuses keys that span processes.
    data = [jax.random.key_data(x) if is_key(x.dtype) else x for x in arrays]
    return [
        jax.random.wrap_key_data(moved, dtype=x.dtype) if is_key(x.dtype) else moved
        for x, moved in zip(arrays, jax.device_put(data, targets), strict=True)
    ]


def load(
    sources: Sequence[Stored],
    shardings: Sequence[Sharding | None],
    on_moved: Callable[[int], object] = lambda nbytes: None,
) -> list[Any]:
    """Stored arrays as JAX arrays with the given shardings, read by several threads."""
    sources = list(map(as_jax_reads_it, sources))
    results: list[Any] = []
    in_flight: list[Any] = []
    for wave in _waves(sources):
        sizes = [sources[i].nbytes for i in wave]
        buffers = dict(zip(wave, allocate_each(sizes), strict=True))
        run_reads([read for i in wave for read in sources[i].reads(buffers[i])], sum(sizes))
        jax.block_until_ready(in_flight)
        in_flight = [adopt(sources[i], buffers[i], shardings[i]) for i in wave]
        results += in_flight
        on_moved(sum(sizes))
    return results


def adopt(source: Stored, buffer: np.ndarray, sharding: Sharding | None) -> jax.Array:
    """`buffer`, which `source` was read into, as a JAX array. On CPU it shares that memory."""
    origin, values = source.origin, source.view(buffer)
    array: Any
    if origin.sharding is not None and is_split(origin.sharding):
        holders = local_shards(origin.sharding, source.shape)
        shards = [
            jax.device_put(shard, device)
            for shard, devices in zip(values, holders, strict=True)
            for device in devices
        ]
        shape = (*source.shape, *source.encoding.shape)
        array = jax.make_array_from_single_device_arrays(shape, origin.sharding, shards)
    elif sharding is not None and not sharding.is_fully_addressable:
        # `device_put` would first compare the values of all processes.
        array = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    elif origin.key_dtype is not None or origin.weak_type:
        array = jax.numpy.array(values)
    else:
        array = values
    if sharding is None and origin.device_layout is not None:
        sharding = default_sharding()
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return origin.restore(jax.device_put(array, _with_layout(sharding, origin.device_layout)))
    return jax.device_put(origin.restore(array), _with_layout(sharding, origin.device_layout))


def as_jax_reads_it(array: Stored) -> Stored:
    """`array` with the dtype that JAX gives it: 64-bit types narrow unless x64 is on."""
    if array.origin.key_dtype is not None:
        return array
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return array if dtype == array.dtype else array.astype(dtype)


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
        elif array.nbytes <= SMALL_BYTES:
            small.append(i)
        else:
            # XLA's CPU client copies in one thread, into pages of 4 KiB that each fault.
            (large if on_cpu and target.num_devices == 1 else rest).append(i)
    if len(small) < _WORTH_COMPILING or not jax.sharding.get_abstract_mesh().empty:
        small, rest = [], rest + small
    copies = [
        *(_copier(target)(*[arrays[i] for i in small]) if small else ()),
        *load([_in_place(arrays[i]) for i in large], [target] * len(large)),
        *put([arrays[i] for i in rest], target),
    ]
    if on_cpu and is_host(target):  # A source may share its memory with a NumPy array.
        jax.block_until_ready(copies)
    results = list(arrays)
    for i, copy in zip((*small, *large, *rest), copies, strict=True):
        results[i] = copy
    return results


@functools.lru_cache(64)
def _copier(target: Sharding) -> Callable[..., Any]:
    space = jax.memory.Space.Host if is_host(target) else jax.memory.Space.Device

    def copy_arrays(*arrays: jax.Array) -> Any:
        return jax.device_put(arrays, space)

    return jax.jit(copy_arrays, out_shardings=target)


def _in_place(array: jax.Array) -> Stored:
    return dataclasses.replace(NUMPY.describe(values_of(array)), origin=origin_of(array))


def _with_layout(sharding: Sharding | None, layout: Any) -> Any:
    return sharding if layout is None else Format(layout, sharding)


def _waves(sources: Sequence[Stored]) -> Iterator[range]:
    first = total = 0
    for i, source in enumerate(sources):
        if total and total + source.nbytes > _WAVE_BYTES:
            yield range(first, i)
            first, total = i, 0
        total += source.nbytes
    if sources:
        yield range(first, len(sources))
