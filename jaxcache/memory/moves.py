"""Moving lists of arrays, of any framework, between the device, the host and the disk."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxcache.memory import jax_arrays
from jaxcache.memory.files import File
from jaxcache.memory.frameworks import frameworks
from jaxcache.memory.regions import first_aliases, is_strided, view_of
from jaxcache.memory.snapshots import Restoration, snapshot
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import UNNAMED, Origin, Stored, Tier, is_split
from jaxcache.memory.tiers import (
    TIERS,
    default_sharding,
    in_tier,
    target_sharding,
    tier_of,
    traced_in,
)
from jaxcache.memory.transfers import load, local_part, put, transfer

Step = Callable[[list[Any]], Sequence[Any]]


def park(
    arrays: Sequence[Any],
    tier: Tier,
    *,
    directory: Directory = None,
    share_below: float = 0,
    destination: Origin | None = None,
) -> list[Any]:
    """A snapshot of each array on the host or on disk. See `snapshot` for the last two options."""
    if destination is not None and destination.framework is None:
        destination = None

    def copy_strided(part: list[Any]) -> list[Stored]:
        return snapshot(
            part, tier, directory=directory, share_below=share_below, destination=destination
        )

    def copy_jax(part: list[Any]) -> list[Any]:
        if tier == "disk":
            return [jax_arrays.spill(array, directory) for array in part]
        # One that was on the host already could be donated, and the snapshot would go with it.
        pairs = zip(part, transfer(part, "host"), strict=True)
        return [jax_arrays.duplicate(x) if x is source else x for source, x in pairs]

    def route(array: Any) -> Step:
        if isinstance(array, jax.Array):
            return _put_traced["host"] if isinstance(array, jax.core.Tracer) else copy_jax
        if not is_strided(array):
            return list if tier == "disk" else _load_into["host"]
        stays = isinstance(array, Stored) and array.tier == tier and not share_below
        return list if stays else copy_strided

    return by_route(arrays, route)


def fetch(
    arrays: Sequence[Any], destination: Origin | None, name: Callable[[int], str]
) -> list[Any]:
    """Each array in `destination`, or back where it came from. Errors call array `i` `name(i)`."""
    if destination is None:
        return by_route(arrays, _way_home)

    def prepared(i: int, array: Any) -> Any:
        if isinstance(array, jax.Array):
            if destination.framework is None:
                return array
            array = jax_arrays.read_out(array)
        view = view_of(array)
        if view is not array and view.origin == destination:
            return array
        if destination.framework is not None and view.origin.framework is destination.framework:
            return view
        view = dataclasses.replace(view, name=name(i)) if view.name == UNNAMED else view
        if destination.framework is None:
            return view
        view.check_whole()
        return destination.framework.adapt(view)

    def convert(part: list[Stored]) -> list[Any]:
        if destination.framework is None:
            return load_once(part, [destination.sharding] * len(part))
        return Restoration(part, destination).run().arrays

    def keep(part: list[Any]) -> list[Any]:
        return part if destination.sharding is None else put(part, destination.sharding)

    sources = [prepared(i, array) for i, array in enumerate(arrays)]
    return by_route(sources, lambda array: convert if isinstance(array, Stored) else keep)


def destination_of(to: Any) -> Origin | None:
    """What `onload` takes as `to`, checked."""
    if to is None:
        return None
    if isinstance(to, Sharding):
        return Origin(sharding=to)
    if isinstance(to, jax.Device):
        return Origin(sharding=jax.sharding.make_single_device_sharding(to))
    for framework in frameworks():
        if (device := framework.device(to)) is not None:
            return Origin(framework, device)
    raise TypeError(
        f"{to!r} is not a place to onload to: give a jax.Device, a Sharding or, after "
        "`import interop`, a torch.device"
    )


def move(
    arrays: Sequence[Any],
    tiers: Sequence[Tier],
    *,
    default: Sharding | None = None,
    directory: Directory = None,
    on_moved: Callable[[int], object] = lambda nbytes: None,
) -> list[Any]:
    """Each array as a JAX function takes it from its tier. One given twice is still one array.

    An array that is not committed to a device goes to the host of `default`.
    """
    moved = {id(array): array for array in arrays}
    wanted = {id(array): tier for array, tier in zip(arrays, tiers, strict=True)}

    def to_disk(part: list[Any]) -> list[Any]:
        # Row-major, so that a stage can read some rows.
        rows = [
            x if isinstance(x, jax.Array) or view_of(x).layout.is_row_major else view_of(x).read()
            for x in part
        ]
        return park(rows, "disk", directory=directory)

    def from_outside(part: list[Any]) -> list[Any]:
        shardings = [target_sharding(array, wanted[id(array)], default) for array in part]
        return load(list(map(view_of, part)), shardings, on_moved)

    def from_jax(tier: Tier, part: list[Any]) -> list[Any]:
        on_moved(sum(array.size * array.dtype.itemsize for array in part))
        return transfer(part, tier, default)

    transfers = {tier: functools.partial(from_jax, tier) for tier in TIERS}

    def route(array: Any) -> Step:
        if lies_in(array, tier := wanted[id(array)]):
            return list
        if isinstance(array, jax.core.Tracer):
            return _put_traced[tier]
        if tier == "disk":
            return to_disk
        return transfers[tier] if isinstance(array, jax.Array) else from_outside

    moved.update(zip(list(moved), by_route(list(moved.values()), route), strict=True))
    return [moved[id(array)] for array in arrays]


def place_stored(
    arrays: Sequence[Stored],
    tiers: Sequence[Tier],
    shardings: Sequence[Sharding | None],
    *,
    directory: Directory = None,
    on_moved: Callable[[int], object] = lambda nbytes: None,
) -> list[Any]:
    """Stored arrays in new tiers and shardings. One that is in order in a file may stay there."""
    results: list[Any] = list(arrays)
    loaded = [i for i, tier in enumerate(tiers) if tier != "disk"]
    targets = [
        None if s is None and tier == "device" else in_tier(s or default_sharding(), tier)
        for s, tier in ((shardings[i], tiers[i]) for i in loaded)
    ]
    for i, array in zip(loaded, load([arrays[i] for i in loaded], targets, on_moved), strict=True):
        results[i] = array
    for i in (i for i, tier in enumerate(tiers) if tier == "disk"):
        array, sharding = arrays[i], shardings[i]
        if not (isinstance(array.storage, File) and array.is_in_order):
            host = in_tier(sharding or default_sharding(), "host")
            array = jax_arrays.spill(load([array], [host])[0], directory)
        elif is_split(sharding):
            array = local_part(array, sharding)
        origin = Origin(sharding=sharding and in_tier(sharding, "device"))
        results[i] = dataclasses.replace(array, origin=origin, name=arrays[i].name)
        on_moved(array.nbytes)
    return results


def lies_in(array: Any, tier: Tier) -> bool:
    """Whether `array` is as `move` leaves it: a `Stored` on disk, a `jax.Array` elsewhere."""
    return tier_of(array) == tier and (tier == "disk" or isinstance(array, jax.Array))


def load_once(sources: list[Stored], shardings: Sequence[Sharding | None]) -> list[Any]:
    """As `load`, but tied torch tensors, which are several objects, become one JAX array."""
    leaders = first_aliases(sources)
    distinct = list(dict.fromkeys(leaders))
    loaded = load([sources[i] for i in distinct], [shardings[i] for i in distinct])
    arrays = dict(zip(distinct, loaded, strict=True))
    return [arrays[leader] for leader in leaders]


def by_route(arrays: Sequence[Any], route: Callable[[Any], Step]) -> list[Any]:
    """Each array after the step that `route` gives it. A step takes all of its arrays at once."""
    routes: dict[Step, list[int]] = {}
    for i, array in enumerate(arrays):
        routes.setdefault(route(array), []).append(i)
    results = list(arrays)
    for step, members in routes.items():
        for i, result in zip(members, step([arrays[i] for i in members]), strict=True):
            results[i] = result
    return results


def _way_home(array: Any) -> Step:
    if type(array) is Stored:
        return _load_into["device"] if array.origin.framework is None else _restore
    if isinstance(array, jax.Array):
        return _put_traced["device"] if isinstance(array, jax.core.Tracer) else _to_device
    return list


def _to_device(arrays: list[Any]) -> list[Any]:
    return transfer(arrays, "device")


def _restore(arrays: list[Stored]) -> list[Any]:
    return Restoration(arrays, None).run().arrays


def _putting(tier: Tier) -> Step:
    return lambda part: [traced_in(array, tier) for array in part]


def _loading(tier: Tier) -> Step:
    return lambda part: load(part, [target_sharding(array, tier) for array in part])


_put_traced = {"host": _putting("host"), "device": _putting("device")}
_load_into = {"host": _loading("host"), "device": _loading("device")}
