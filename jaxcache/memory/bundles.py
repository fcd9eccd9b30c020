"""Many small JAX arrays as one flat array, which moves in one transfer."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxcache.memory.jax_arrays import device_layout, has_whole_bytes, is_wide, keeping_width
from jaxcache.memory.moves import move
from jaxcache.memory.stored import Stored
from jaxcache.memory.tiers import a_device, in_tier, is_host, outside_any_mesh

# A JAX array cannot be a view, so a bundle and its parts are on the device together for a moment.
# That is why a bundle is bounded, and why an array that fills the link by itself travels alone.
_LARGEST_PART = 4 << 20
_LARGEST_PART_ON_CPU = 16 << 10  # where a transfer is only a copy, and packing adds one
_LARGEST_BUNDLE = 64 << 20
_MOST_PARTS = 1024  # Each part adds to the compiling, which bundles of equal shapes share.


class Bundle(NamedTuple):
    """Arrays of one dtype on one device, known by their positions in a list."""

    members: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype
    sharding: Sharding
    committed: bool

    @property
    def is_on_cpu(self) -> bool:
        """There XLA takes 7 ms to compile each slice, and NumPy makes it for nothing."""
        return a_device(self.sharding).platform == "cpu"

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        device, wide = a_device(self.sharding), is_wide(self.dtype)
        with outside_any_mesh(), jax.default_device(device), keeping_width(wide):
            yield

    def split(self, flat: jax.Array | Stored) -> Sequence[jax.Array]:
        """The arrays again, from their flat one on the host or the disk."""
        with self.settings():
            if not self.is_on_cpu:
                return _split(move([flat], ["device"])[0], self.shapes)
            values, pairs = np.asarray(flat), zip(_bounds(self.shapes), self.shapes, strict=True)
            parts = [values[bounds].reshape(shape) for bounds, shape in pairs]
            return _copier(self.sharding if self.committed else None)(*parts)


@dataclasses.dataclass(frozen=True)
class _Kinds:
    """What decides the bundles. Long lists of these compare much faster than they hash."""

    avals: list[Any]
    shardings: list[Sharding]
    committed: list[bool]
    positions: list[int]

    def __hash__(self) -> int:
        return hash((len(self.avals), *self.avals[:4]))


def bundle_up(arrays: Sequence[Any]) -> Iterator[tuple[Bundle, jax.Array]]:
    """Bundles of the arrays that gain from it, each with its flat array on the host."""
    types = {kind for kind in set(map(type, arrays)) if issubclass(kind, jax.Array)}
    own = [array for array in arrays if type(array) in types]
    kinds = _Kinds(
        [array.aval for array in own],
        [array.sharding for array in own],
        [array.committed for array in own],
        [i for i, array in enumerate(arrays) if type(array) in types],
    )
    for bundle in _choose(kinds):
        parts = [arrays[i] for i in bundle.members]
        # Asking an array for its layout takes as long as all the rest, so on a CPU try first.
        flat: Any = _join_on_cpu(bundle, parts) if bundle.is_on_cpu else None
        if flat is None:
            kept = [device_layout(part) is None for part in parts]
            members, shapes = compress(bundle.members, kept), compress(bundle.shapes, kept)
            bundle = bundle._replace(members=tuple(members), shapes=tuple(shapes))
            if not (parts := list(compress(parts, kept))):
                continue
            with bundle.settings():
                flat = _join_on_cpu(bundle, parts) if bundle.is_on_cpu else _concatenate(*parts)
        with bundle.settings():
            flat = jax.device_put(flat, in_tier(bundle.sharding, "host")).block_until_ready()
        yield bundle, flat


@functools.lru_cache(64)
def _choose(kinds: _Kinds) -> list[Bundle]:
    runs: defaultdict[Any, list[dict[int, Any]]] = defaultdict(list)
    room: dict[Any, int] = {}
    rows = zip(kinds.avals, kinds.shardings, kinds.committed, kinds.positions, strict=True)
    for aval, sharding, committed, position in rows:
        if aval.weak_type or not has_whole_bytes(aval) or sharding.num_devices > 1:
            continue
        key, nbytes = (aval.dtype, sharding, committed), aval.size * aval.dtype.itemsize
        largest = _LARGEST_PART_ON_CPU if a_device(sharding).platform == "cpu" else _LARGEST_PART
        if nbytes > largest or is_host(sharding):
            continue
        if room.get(key, -1) < nbytes or len(runs[key][-1]) == _MOST_PARTS:
            runs[key].append({})
            room[key] = _LARGEST_BUNDLE
        runs[key][-1][position] = aval.shape
        room[key] -= nbytes
    return [
        Bundle(tuple(run), tuple(run.values()), *key)
        for key in runs
        for run in runs[key]
        if len(run) > 1
    ]


def _join_on_cpu(bundle: Bundle, parts: list[Any]) -> np.ndarray | None:
    """None if a part is not row-major."""
    # Python's buffer protocol has no format for bfloat16 and its kin, but NumPy needs none.
    sources: Any = parts if bundle.dtype.isbuiltin == 1 else list(map(np.asarray, parts))
    try:
        return np.frombuffer(b"".join(sources), bundle.dtype)
    except TypeError:
        return None


@functools.lru_cache(64)
def _bounds(shapes: tuple[tuple[int, ...], ...]) -> list[slice]:
    ends = list(accumulate(map(math.prod, shapes), initial=0))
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
