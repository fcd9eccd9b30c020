"""A JAX array as bytes, and what it is besides."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache.memory.buffers import Memory, as_bytes
from jaxcache.memory.spill import Directory, Extent
from jaxcache.memory.stored import Origin, Storage, Stored, is_split, local_shards
from jaxcache.memory.tiers import default_sharding, in_tier, outside_any_mesh


def device_layout(array: Any) -> Any:
    """The layout of `array`, unless it is row-major."""
    if array.ndim < 2 or isinstance(array, jax.core.Tracer) or is_key(array.dtype):
        return None
    layout = array.format.layout
    is_row_major = layout is None or layout.major_to_minor == tuple(range(array.ndim))
    return None if is_row_major else layout


def is_plain(array: Any) -> bool:
    """Whether `array` is some whole bytes in row-major order."""
    return has_whole_bytes(array.aval) and device_layout(array) is None


@functools.lru_cache(4096)
def has_whole_bytes(aval: Any) -> bool:
    return aval.size > 0 and not is_key(aval.dtype) and jax.dtypes.itemsize_bits(aval.dtype) >= 8


def is_wide(dtype: Any) -> bool:
    return not is_key(dtype) and dtype.itemsize >= (16 if dtype.kind == "c" else 8)


def keeping_width(wide: bool) -> contextlib.AbstractContextManager[Any]:
    """With x64 off, JAX narrows whatever passes through NumPy or a jitted function."""
    return jax.enable_x64(True) if wide else contextlib.nullcontext()


def origin_of(array: Any) -> Origin:
    is_placed = array.committed or array.sharding.device_set != default_sharding().device_set
    return Origin(
        sharding=in_tier(array.sharding, "device") if is_placed else None,
        device_layout=device_layout(array),
        weak_type=array.aval.weak_type,
        is_wide=is_wide(array.dtype),
        key_dtype=array.dtype if is_key(array.dtype) else None,
    )


def values_of(array: Any) -> np.ndarray:
    """The values of an array or, if it is split between processes, this one's shards, stacked."""
    if is_split(array.sharding):
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        holders = local_shards(array.sharding, array.shape)
        return np.stack([values_of(shards[devices[0]]) for devices in holders])
    if not array.is_fully_addressable:
        return values_of(array.addressable_data(0))
    if is_key(array.dtype):
        with outside_any_mesh():
            array = jax.random.key_data(array)
    if array.sharding.num_devices == 1 and array.device.platform == "cpu":
        return np.asarray(array)
    # JAX keeps a host copy on each array that NumPy has read. This one goes with the alias.
    return np.asarray(jax.device_put(array, array.sharding, may_alias=True))


def duplicate(array: Any) -> jax.Array:
    if is_key(array.dtype):
        return jax.random.wrap_key_data(duplicate(jax.random.key_data(array)), dtype=array.dtype)
    place = array.sharding if device_layout(array) is None else array.format
    return put_on(array, place if array.committed else None, may_alias=False).block_until_ready()


def put_on(arrays: Any, places: Any, may_alias: bool | None = None) -> Any:
    """`jax.device_put`, for JAX arrays that may be on the host."""
    try:
        return jax.device_put(arrays, places, may_alias=may_alias)
    except jax.errors.JaxRuntimeError as error:
        if "Unsupported layout" not in str(error):
            raise
    # From jax 0.12.1 on CPU, what a compiled function put on the host only another can copy.
    with outside_any_mesh():
        arrays = jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Device), arrays)
    return jax.device_put(arrays, places)


def spill(array: jax.Array, directory: Directory) -> Stored:
    data = as_bytes(values_of(array))
    extent = Extent(len(data), directory)
    extent.write(data)
    return _stored(array, extent)


def read_out(array: jax.Array) -> Stored:
    """`array` in host memory, which it may share."""
    return _stored(array, Memory(as_bytes(values_of(array))))


def _stored(array: jax.Array, storage: Storage) -> Stored:
    dtype = array.dtype
    encoding = np.dtype((jnp.uint32, (dtype.itemsize // 4,))) if is_key(dtype) else dtype
    return Stored(storage, 0, array.shape, dtype, encoding, origin_of(array))


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype)
