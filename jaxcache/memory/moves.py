"""Moving arrays between the device, the host and the disk."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jax.tree_util import KeyPath

from jaxcache.memory.buffers import Memory, as_bytes
from jaxcache.memory.files import Directory, spill
from jaxcache.memory.stored import Origin, Storage, Stored, Tier
from jaxcache.memory.threads import reader_pool, with_current_settings
from jaxcache.memory.tiers import in_tier, target_sharding, tier_of
from jaxcache.memory.walk import arrays_in, describe, replace_arrays


def offload(
    value: Any, to: Literal["host", "disk"] = "host", *, directory: Directory = None
) -> Any:
    """A snapshot of `value` with every array on the host or on disk, in the same containers.

    A JAX array on the host is still a `jax.Array`; any other offloaded array is a `Stored`. Arrays
    already on disk stay there when `to="disk"`. Spill files go to `directory`, else to
    `$JAXCACHE_DIR`, else to the user's cache folder, and vanish with their last array.

    >>> import jax.numpy as jnp
    >>> parked = offload({"w": jnp.arange(3.0)}, to="disk")
    >>> parked
    {'w': Stored(float32[3], tier='disk')}
    >>> onload(parked)
    {'w': Array([0., 1., 2.], dtype=float32)}
    """
    if to not in ("host", "disk"):
        raise ValueError(f"to={to!r} is not a tier to offload to: give 'host' or 'disk'")
    arrays = _concrete_arrays(value, traced=to == "host")
    if to == "disk":
        return replace_arrays(value, move(arrays, ["disk"] * len(arrays), directory=directory))
    from_jax = [array for array in arrays if not _is_numpy(array)]
    moved = iter(move(from_jax, ["host"] * len(from_jax)))

    def snapshot(array: Any) -> Any:
        if _is_numpy(array):
            return _snapshot(array)
        result = next(moved)  # The same array, if it was there already, and that can be donated.
        return jax.device_put(array, may_alias=False) if result is array else result

    return replace_arrays(value, map(snapshot, arrays))


def onload(value: Any, to: Any = None) -> Any:
    """`value` with every array back in its own framework, device and sharding.

    With `to`, a JAX `Device` or `Sharding`, every array becomes a JAX array there instead.
    """
    arrays = _concrete_arrays(value, traced=True)
    if to is not None:
        if not isinstance(to, jax.Device | Sharding):
            raise TypeError(f"to={to!r} is neither a jax.Device nor a Sharding")
        sharding = to if isinstance(to, Sharding) else jax.sharding.make_single_device_sharding(to)
        return replace_arrays(value, _put(arrays, [sharding] * len(arrays)))
    from_jax = [array for array in arrays if not _is_numpy(array)]
    moved = iter(move(from_jax, ["device"] * len(from_jax)))
    return replace_arrays(value, (np.asarray(a) if _is_numpy(a) else next(moved) for a in arrays))


def move(
    arrays: Sequence[Any],
    tiers: Sequence[Tier],
    *,
    default: Sharding | None = None,
    directory: Directory = None,
    on_moved: Callable[[int], object] = lambda nbytes: None,
) -> list[Any]:
    """Each array in its tier. One that is given twice moves once, and is still one array.

    An array that is not committed to a device goes to the host of `default`.
    """
    moved = {id(array): array for array in arrays}
    wanted = {id(array): tier for array, tier in zip(arrays, tiers, strict=True)}
    to_spill: list[Any] = []
    to_put: list[Any] = []
    for key, array in moved.items():
        if lies_in(array, wanted[key]):
            continue
        if isinstance(array, jax.core.Tracer):
            space = jax.memory.Space.Host if wanted[key] == "host" else jax.memory.Space.Device
            moved[key] = jax.device_put(array, space)
        else:
            (to_spill if wanted[key] == "disk" else to_put).append(array)
    spilled = _spill(to_spill, directory)
    put = _put(
        to_put, [target_sharding(array, wanted[id(array)], default) for array in to_put], on_moved
    )
    moved.update(zip(map(id, to_spill + to_put), spilled + put, strict=True))
    return [moved[id(array)] for array in arrays]


def lies_in(array: Any, tier: Tier) -> bool:
    """Whether `array` is as `move` leaves it: a `Stored` on disk, a `jax.Array` elsewhere."""
    return tier_of(array) == tier and (tier == "disk" or isinstance(array, jax.Array))


def as_jax_reads_it(array: Stored) -> Stored:
    """`array` with the dtype that JAX gives it: 64-bit types narrow unless x64 is on."""
    if array.origin.key_dtype is not None:
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return array if dtype == array.dtype else array.astype(dtype)


def _concrete_arrays(value: Any, *, traced: bool) -> list[Any]:
    def check(path: KeyPath, array: Any) -> Any:
        if isinstance(array, jax.ShapeDtypeStruct):
            raise TypeError(f"{describe(path)} is a ShapeDtypeStruct: it has no values to move")
        if isinstance(array, jax.core.Tracer) and not traced:
            raise TypeError(f"{describe(path)} is traced: under jit, offload to 'host' instead")
        if isinstance(array, np.ma.MaskedArray) or array.dtype == object:
            raise TypeError(f"{describe(path)} is a masked or object array, more than its bytes")
        return array

    return [check(path, array) for path, array in arrays_in(value)]


def _is_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray) or (isinstance(array, Stored) and array.origin.is_numpy)


def _put(
    arrays: list[Any],
    shardings: list[Any],
    on_moved: Callable[[int], object] = lambda nbytes: None,
) -> list[Any]:
    """JAX arrays with the given shardings. Those not yet in JAX are read by several threads."""
    results = list(arrays)
    inside = [i for i, array in enumerate(arrays) if isinstance(array, jax.Array)]
    put = jax.device_put([arrays[i] for i in inside], [shardings[i] for i in inside])
    for i, array in zip(inside, put, strict=True):
        results[i] = array
    on_moved(sum(arrays[i].size * arrays[i].dtype.itemsize for i in inside))

    outside = [i for i, array in enumerate(arrays) if not isinstance(array, jax.Array)]
    sources = [as_jax_reads_it(_as_stored(arrays[i])) for i in outside]
    load = with_current_settings(lambda source, to: load_array(source.origin, source.read(), to))
    pool = reader_pool()
    try:
        loaded = pool.map(load, sources, [shardings[i] for i in outside])
        for i, source, array in zip(outside, sources, loaded, strict=True):
            results[i] = array
            on_moved(source.nbytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def load_array(origin: Origin, values: np.ndarray, sharding: Sharding | None) -> jax.Array:
    """`values`, read from a `Stored`, as a JAX array. On CPU it shares their memory."""
    if origin.key_dtype is not None or origin.weak_type:
        return jax.device_put(origin.restore(jax.numpy.array(values)), sharding)
    # Waiting bounds the host memory that transfers in flight hold.
    return jax.device_put(values, sharding).block_until_ready()


def _as_stored(array: np.ndarray | Stored) -> Stored:
    return array if isinstance(array, Stored) else _describe(array, Memory(as_bytes(array)), 0)


def _snapshot(array: np.ndarray | Stored) -> Stored:
    if isinstance(array, Stored) and array.tier == "host":
        return array
    return _as_stored(array.read() if isinstance(array, Stored) else np.array(array, order="C"))


def _spill(arrays: list[Any], directory: Directory) -> list[Stored]:
    if not arrays:
        return []
    file = spill((as_bytes(_values(array)) for array in arrays), directory)
    sizes = [array.size * array.dtype.itemsize for array in arrays]
    offsets = itertools.accumulate(sizes, initial=0)
    return [_describe(array, file, offset) for array, offset in zip(arrays, offsets, strict=False)]


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _values(array: Any) -> np.ndarray:
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    # JAX keeps a host copy on each array that NumPy has read. This one goes with the alias.
    alias = jax.device_put(array, array.sharding, may_alias=True)
    return np.asarray(jax.random.key_data(alias) if _is_key(array) else alias)


def _describe(array: Any, storage: Storage, offset: int) -> Stored:
    """The `Stored` for `array`, whose bytes lie at `offset` in `storage`."""
    if not isinstance(array, jax.Array):
        return Stored(storage, offset, array.shape, array.dtype, array.dtype, Origin(is_numpy=True))
    sharding = in_tier(array.sharding, "device") if array.committed else None
    if _is_key(array):
        encoding = np.dtype((np.uint32, (array.dtype.itemsize // 4,)))
        origin = Origin(sharding=sharding, key_dtype=array.dtype)
    else:
        encoding, origin = array.dtype, Origin(sharding=sharding, weak_type=array.weak_type)
    return Stored(storage, offset, array.shape, array.dtype, encoding, origin)
