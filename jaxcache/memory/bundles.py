"""Many small JAX arrays as one flat array, which moves in one transfer."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxcache.memory.buffers import allocate
from jaxcache.memory.jax_arrays import device_layout, has_whole_bytes
from jaxcache.memory.moves import move
from jaxcache.memory.stored import Stored
from jaxcache.memory.tiers import a_device, in_tier, is_host, outside_any_mesh

# A JAX array cannot be a view, so a bundle and its parts are on the device together for a moment.
# That is why a bundle is bounded, and why an array that fills the link by itself travels alone.
_LARGEST_PART = 4 << 20
_LARGEST_BUNDLE = 64 << 20


class Bundle(NamedTuple):
    """Arrays of one dtype on one device, known by their positions in a list."""

    members: list[int]
    shapes: Any
    dtype: np.dtype
    sharding: Sharding
    committed: bool

    @property
    def is_on_cpu(self) -> bool:
        """There XLA takes 7 ms to compile each slice, and NumPy makes it for nothing."""
        return a_device(self.sharding).platform == "cpu"

    def join(self, arrays: Sequence[Any]) -> jax.Array:
        """The flat array, on the host."""
        parts, host = [arrays[i] for i in self.members], in_tier(self.sharding, "host")
        if not self.is_on_cpu:
            with outside_any_mesh():
                return jax.device_put(_concatenate(*parts), host).block_until_ready()
        flat = allocate(_bounds(self.shapes)[-1].stop * self.dtype.itemsize).view(self.dtype)
        np.concatenate(list(map(np.asarray, parts)), axis=None, out=flat)
        return jax.device_put(flat, host)

    def split(self, flat: jax.Array | Stored) -> Sequence[jax.Array]:
        """Undoes `join`, from the host or the disk."""
        with outside_any_mesh(), jax.default_device(a_device(self.sharding)):
            if not self.is_on_cpu:
                return _split(move([flat], ["device"])[0], self.shapes)
            values, pairs = np.asarray(flat), zip(_bounds(self.shapes), self.shapes, strict=True)
            parts = [values[bounds].reshape(shape) for bounds, shape in pairs]
            return _copier(self.sharding if self.committed else None)(*parts)


def choose_bundles(arrays: Sequence[Any]) -> list[Bundle]:
    """The arrays that gain from moving together, and lose nothing by it."""
    alike: defaultdict[Any, list[int]] = defaultdict(list)
    for i, array in enumerate(arrays):
        if isinstance(array, jax.Array):
            alike[array.aval, array.sharding, array.committed].append(i)
    filling: dict[Any, Bundle] = {}
    room: dict[Any, int] = {}
    bundles = []
    for (aval, sharding, committed), members in alike.items():
        nbytes = _bytes_if_it_fits(aval, sharding)
        key, shape = (aval.dtype, sharding, committed), aval.shape
        for i in members if nbytes else ():
            if len(shape) > 1 and device_layout(arrays[i]) is not None:
                continue
            if room.get(key, 0) < nbytes:
                filling[key], room[key] = Bundle([], [], *key), _LARGEST_BUNDLE
                bundles.append(filling[key])
            room[key] -= nbytes
            filling[key].members.append(i)
            filling[key].shapes.append(shape)
    return [b._replace(shapes=tuple(b.shapes)) for b in bundles if len(b.members) > 1]


@functools.lru_cache(4096)
def _bytes_if_it_fits(aval: Any, sharding: Sharding) -> int:
    if aval.weak_type or not has_whole_bytes(aval) or sharding.num_devices > 1 or is_host(sharding):
        return 0
    nbytes = aval.size * aval.dtype.itemsize
    return nbytes if nbytes <= _LARGEST_PART else 0


@functools.lru_cache(64)
def _bounds(shapes: tuple[tuple[int, ...], ...]) -> list[slice]:
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    return list(map(slice, ends, ends[1:]))


@jax.jit
def _concatenate(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate([part.ravel() for part in parts])


@jax.jit(static_argnums=1)
def _split(flat: jax.Array, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    pairs = zip(_bounds(shapes), shapes, strict=True)
    return [jax.lax.slice(flat, [b.start], [b.stop]).reshape(shape) for b, shape in pairs]


@functools.lru_cache(64)
def _copier(sharding: Sharding | None) -> Callable[..., Any]:
    def copy_arrays(*parts: jax.Array) -> list[jax.Array]:
        return list(map(jax.lax.copy_p.bind, parts))

    return jax.jit(copy_arrays, out_shardings=sharding)
