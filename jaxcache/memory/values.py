"""`offload`, `pack` and `onload`: moving whole nested values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, final

import jax

from jaxcache.memory.bundles import Bundle, bundle_up
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.moves import destination_of, fetch, move, park
from jaxcache.memory.report import report
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Origin
from jaxcache.memory.walk import Holder, Structure, flatten

Parking = Literal["host", "disk"]


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Packed(Holder):
    """A value, offloaded in shared buffers. `pack` makes one; `onload` undoes it."""

    structure: Structure
    bundles: list[Bundle]
    flats: list[Any]  # one for each bundle
    loose: list[int]  # the positions of the arrays that are in no bundle
    parked: list[Any]  # and those arrays

    def contents(self) -> list[Any]:
        return self.flats + self.parked

    def __repr__(self) -> str:
        return f"Packed, {len(self.structure.arrays)} arrays\n{report(self)}"


def offload(value: Any, to: Parking = "host", *, directory: Directory = None) -> Any:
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
    check_parking(to)
    arrays, structure = movable(value, traced=to == "host", packed=True)
    parked = iter(park([x for x in arrays if type(x) is not Packed], to, directory=directory))
    return structure.build(
        [_repack(x, to, directory) if type(x) is Packed else next(parked) for x in arrays]
    )


def pack(value: Any, to: Parking = "host", *, directory: Directory = None) -> Packed:
    """A snapshot of `value` in aligned buffers that each return in one transfer.

    The arguments are those of `offload`.

    >>> import jax.numpy as jnp
    >>> onload(pack({"a": jnp.arange(2), "b": [jnp.arange(3)]}))
    {'a': Array([0, 1], dtype=int32), 'b': [Array([0, 1, 2], dtype=int32)]}
    """
    return pack_for(None, value, to, directory)


def pack_for(destination: Origin | None, value: Any, to: Parking, directory: Directory) -> Packed:
    check_parking(to)
    arrays, structure = movable(value)
    bundles, flats = [], []
    for bundle, flat in bundle_up(arrays):
        bundles.append(bundle)
        flats += move([flat], [to], directory=directory)
    loose = sorted(set(range(len(arrays))).difference(*(bundle.members for bundle in bundles)))
    rest = [arrays[i] for i in loose]
    parked = park(rest, to, directory=directory, share_below=math.inf, destination=destination)
    return Packed(structure, bundles, flats, loose, parked)


def onload(value: Any, to: Any = None) -> Any:
    """`value` with every array back in its own framework, device, sharding and layout.

    With `to`, every array goes there instead: as a JAX array to a JAX `Device` or `Sharding`, and
    as a tensor to a `torch.device`.
    """
    return onload_to(destination_of(to), value)


@without_collecting()
def onload_to(destination: Origin | None, value: Any) -> Any:
    is_jax = destination is None or destination.framework is None
    arrays, structure = movable(value, traced=is_jax, packed=True)
    plain = [i for i, array in enumerate(arrays) if type(array) is not Packed]
    fetched = iter(_fetch(arrays, plain, structure, destination))
    return structure.build(
        [_unpack(x, destination) if type(x) is Packed else next(fetched) for x in arrays]
    )


def check_parking(to: Any) -> None:
    if to not in ("host", "disk"):
        raise ValueError(f"to={to!r} is not a tier to offload to: give 'host' or 'disk'")


def movable(
    value: Any, *, traced: bool = False, packed: bool = False
) -> tuple[list[Any], Structure]:
    """As `flatten`, for arrays that have values. The options let in tracers and packed values."""
    arrays, structure = flatten(value)
    for kind in set(map(type, arrays)):
        if issubclass(kind, jax.ShapeDtypeStruct):
            fault = "a ShapeDtypeStruct: it has no values to move"
        elif issubclass(kind, jax.core.Tracer) and not traced:
            fault = "traced: under jit, offload to 'host' instead"
        elif issubclass(kind, Holder) and not (packed and kind is Packed):
            fault = f"a jc.{kind.__name__}, which has offloaded its own arrays"
        else:
            continue
        raise TypeError(f"{structure.name(list(map(type, arrays)).index(kind))} is {fault}")
    return arrays, structure


def _fetch(
    arrays: list[Any], chosen: Sequence[int], structure: Structure, destination: Origin | None
) -> list[Any]:
    return fetch([arrays[i] for i in chosen], destination, lambda i: structure.name(chosen[i]))


def _repack(packed: Packed, to: Parking, directory: Directory) -> Packed:
    flats = move(packed.flats, [to] * len(packed.flats), directory=directory)
    parked = park(packed.parked, to, directory=directory, share_below=math.inf)
    return dataclasses.replace(packed, flats=flats, parked=parked)


def _unpack(packed: Packed, destination: Origin | None) -> Any:
    arrays: list[Any] = [None] * len(packed.structure.arrays)

    def assign(positions: Sequence[int], values: Sequence[Any]) -> None:
        for i, value in zip(positions, values, strict=True):
            arrays[i] = value

    assign(packed.loose, packed.parked)
    for bundle, flat in zip(packed.bundles, packed.flats, strict=True):
        assign(bundle.members, bundle.split(flat))
    away = packed.loose if destination is None else range(len(arrays))
    assign(away, _fetch(arrays, away, packed.structure, destination))
    return packed.structure.build(arrays)
