"""Where the batches of an `IntermediatesCache`, and of the caches made from it, are put."""

import weakref
from typing import Any

import jax

from jaxcache.memory.buffers import Memory
from jaxcache.memory.frameworks import Span
from jaxcache.memory.moves import park
from jaxcache.memory.regions import is_strided, sharing, view_of
from jaxcache.memory.report import measure
from jaxcache.memory.snapshots import Slot, same_bytes
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Origin, Stored
from jaxcache.memory.transfers import SMALL_BYTES
from jaxcache.memory.values import Parking, movable, onload_to
from jaxcache.memory.walk import flatten


class _Charge(weakref.ref[Any]):
    """Host memory that is taken for as long as a block lives."""

    __slots__ = "key", "nbytes"
    key: int
    nbytes: int


class BatchStore:
    """Offloads values, to the host while what it has put there is within `host_bytes`."""

    def __init__(self, host_bytes: int, destination: Origin | None, directory: Directory) -> None:
        self._room = host_bytes
        self._destination = destination
        self._directory = directory
        self._on_host: dict[int, _Charge] = {}
        self._refund = self._refund_charge  # bound once: there may be a million charges
        # By the id of a caller's array: that array and its latest snapshot. It holds neither.
        self._seen: dict[int, tuple[weakref.ref[Any], weakref.ref[Any]]] = {}

    def put(self, value: Any) -> Any:
        """A snapshot of `value`. An array that was put before, and is unchanged, is not copied."""
        arrays, structure = movable(value)
        alone = _unshared(arrays)
        known = {i: found for i in alone if (found := self._snapshot_of(arrays[i])) is not None}
        new = [array for i, array in enumerate(arrays) if i not in known]
        copies = iter(self._park(new))
        parked = [known[i] if i in known else next(copies) for i in range(len(arrays))]
        for i in alone:
            self._remember(arrays[i], parked[i])
        return structure.build(parked)

    def get(self, parked: Any) -> Any:
        return onload_to(self._destination, parked)

    def note_copies(self, parked: Any, fetched: Any) -> None:
        """Notes what `get` made of `parked`, so that putting an array back stores nothing new."""
        copies, originals = flatten(fetched)[0], flatten(parked)[0]
        if len(copies) == len(originals):
            for i in _unshared(copies):
                self._remember(copies[i], originals[i])

    def _park(self, arrays: list[Any]) -> list[Any]:
        tier: Parking = "disk"
        if self._room > 0:
            sizes = measure(arrays)
            if sizes.device_bytes + sizes.host_bytes + sizes.disk_bytes <= self._room:
                tier = "host"
        # A large array has a block of its own, so that replacing it frees it.
        parked = park(
            arrays,
            tier,
            directory=self._directory,
            share_below=SMALL_BYTES,
            destination=self._destination,
        )
        for array in parked if tier == "host" else ():
            self._charge(array)
        return parked

    def _charge(self, array: Any) -> None:
        block: Any = array
        if isinstance(array, Stored):
            block = array.storage.block if isinstance(array.storage, Slot) else array.storage
        if (key := id(block)) not in self._on_host:
            nbytes = len(block.data) if isinstance(block, Memory) else measure([block]).host_bytes
            self._room -= nbytes
            self._on_host[key] = charge = _Charge(block, self._refund)
            charge.key, charge.nbytes = key, nbytes

    def _refund_charge(self, charge: _Charge) -> None:
        del self._on_host[charge.key]
        self._room += charge.nbytes

    def _remember(self, array: Any, parked: Any) -> None:
        source = weakref.KeyedRef(array, self._forget, id(array))
        self._seen[id(array)] = source, weakref.ref(parked)

    def _forget(self, reference: Any) -> None:
        self._seen.pop(reference.key, None)

    def _snapshot_of(self, array: Any) -> Any:
        source, snapshot = self._seen.get(id(array), (None, None))
        if source is None or snapshot is None or source() is not array:
            return None
        parked = snapshot()
        if parked is None or isinstance(array, jax.Array | Stored):  # these do not change
            return parked
        if not is_strided(parked):
            return None
        # A loader may refill one buffer for every batch, so identity proves nothing.
        view = view_of(array)
        if (view.layout, view.dtype, view.origin) != (parked.layout, parked.dtype, parked.origin):
            return None
        return parked if same_bytes(_span(view), _span(parked)) else None


def _unshared(arrays: list[Any]) -> list[int]:
    if len(arrays) == 1:
        return [0]
    return [group[0] for group in sharing(arrays) if len(group) == 1]


def _span(view: Stored) -> Span:
    layout = view.layout
    return Span(view.storage, view.offset + layout.low, layout.high - layout.low)
