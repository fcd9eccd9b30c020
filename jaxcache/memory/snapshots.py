"""Copying strided arrays to the host or the disk and back, in storage order, region by region."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcache.memory.buffers import Memory, allocate
from jaxcache.memory.frameworks import Framework, Span, Window, framework_of
from jaxcache.memory.numpy_arrays import NUMPY
from jaxcache.memory.regions import Region, is_one_view, regions, view_of
from jaxcache.memory.spill import Directory, Extent
from jaxcache.memory.stored import PIECE_BYTES, Origin, Storage, Stored, Tier
from jaxcache.memory.threads import read_spans

# What CUDA's allocators give. Libraries choose their kernels by it, and so their rounding.
_SLOT_ALIGNMENT = 256


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """One region's place in a block that holds several."""

    block: Storage
    start: int

    @property
    def tier(self) -> Tier:
        return self.block.tier

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        self.block.read_into(buffer, self.start + offset)


class Restored(NamedTuple):
    arrays: list[Any]
    buffers: list[tuple[Span, Any]]  # each transfer: where it came from, and the bytes it made


def snapshot(
    arrays: Sequence[Any],
    tier: Tier,
    *,
    directory: Directory = None,
    share_below: float = 0,
    destination: Origin | None = None,
) -> list[Stored]:
    """Copies of `arrays` in `tier`.

    Regions smaller than `share_below` lie in one block, which returns in one transfer and is freed
    as one. Host memory is chosen to suit `destination`, or else the device that an array came from.
    """
    views = [without_cast(view_of(array)) for array in arrays]
    blocks: defaultdict[Any, list[Region]] = defaultdict(list)
    for region in regions(views):
        first = region.members[0]
        if views[first].layout.has_gaps and is_one_view(region, views):
            region = _compacted(region, arrays[first], views)
        shared = region.stop - region.start < share_below
        blocks[destination or views[first].origin, None if shared else first].append(region)

    stored = list(views)
    spans, buffers = [], []
    for (origin, _), members in blocks.items():
        starts, nbytes = _arrange(members)
        if tier == "host":
            block: Any = Memory(origin.framework.host_buffer(nbytes, origin.device))
        else:
            block = Extent(nbytes, directory)
        for region, start in zip(members, starts, strict=True):
            span = region.span
            if tier == "host":
                spans.append(span)
                buffers.append(block.data[start : start + span.nbytes])
            else:
                _write(span, block, start)
            storage = Slot(block, start) if len(members) > 1 else block
            for i in region.members:
                stored[i] = views[i].at(storage, views[i].offset - region.start)
    read_spans(spans, buffers)
    return stored


class Restoration:
    """How to make new arrays in `destination`, or each where it came from, any number of times.

    Neighbours in a block come in one transfer, if `together`.
    """

    def __init__(
        self, arrays: Sequence[Stored], destination: Origin | None, *, together: bool = True
    ) -> None:
        views = [without_cast(array) for array in arrays]
        groups: defaultdict[Origin, list[Region]] = defaultdict(list)
        if destination is not None:
            groups[destination] = regions(views)
        for region in regions(views) if destination is None else ():
            groups[views[region.members[0]].origin].append(region)
        self._count = len(views)
        self._transfers = []
        for origin, members in groups.items():
            spans, places = _join(members, together)
            contents: list[list[Window]] = [[] for _ in spans]
            positions: list[list[int]] = [[] for _ in spans]
            for region, number, base in places:
                inside = [(views[i].offset - region.start, views[i]) for i in region.members]
                contents[number].append(Window(base, base + region.stop - region.start, inside))
                positions[number] += region.members
            self._transfers.append((origin, spans, contents, positions))

    def run(self, load: Callable[[list[Span]], list[Any]] | None = None) -> Restored:
        """`load` replaces the transfers."""
        restored = Restored([None] * self._count, [])
        for origin, spans, contents, positions in self._transfers:
            framework: Framework = origin.framework
            buffers = load(spans) if load else framework.load(spans, origin.device)
            restored.buffers.extend(zip(spans, buffers, strict=True))
            for buffer, windows, members in zip(buffers, contents, positions, strict=True):
                for i, array in zip(members, framework.views(buffer, windows), strict=True):
                    restored.arrays[i] = array
        return restored


def without_cast(view: Stored) -> Stored:
    """`view` or, if it is to be cast as it is read, its values."""
    return view if view.dtype == view.encoding else row_major(view)


def row_major(view: Stored) -> Stored:
    """A row-major copy of `view`, in bytes of its own."""
    return dataclasses.replace(NUMPY.describe(view.read()), origin=view.origin, name=view.name)


def same_bytes(a: Span, b: Span) -> bool:
    if a.nbytes != b.nbytes:
        return False
    left, right = (allocate(min(a.nbytes, PIECE_BYTES)) for _ in range(2))
    for first in range(0, a.nbytes, PIECE_BYTES):
        left, right = left[: a.nbytes - first], right[: a.nbytes - first]
        a.storage.read_into(left, a.start + first)
        b.storage.read_into(right, b.start + first)
        if not np.array_equal(left, right):
            return False
    return True


def _compacted(region: Region, array: Any, views: list[Stored]) -> Region:
    """Puts a copy without gaps in the place of each view of `region`."""
    framework = framework_of(array)
    view = framework.describe(framework.compact(array)) if framework else row_major(array)
    for i in region.members:
        views[i] = view
    return dataclasses.replace(regions([view])[0], members=region.members)


def _arrange(members: list[Region]) -> tuple[list[int], int]:
    """Where each region starts in their block, and its size."""
    starts, end = [], 0
    for region in members:
        starts.append(end + -end % _SLOT_ALIGNMENT)
        end = starts[-1] + region.stop - region.start
    return starts, end


def _write(span: Span, extent: Extent, start: int) -> None:
    scratch = allocate(min(span.nbytes, PIECE_BYTES))
    for first in range(0, span.nbytes, PIECE_BYTES):
        piece = scratch[: span.nbytes - first]
        span.storage.read_into(piece, span.start + first)
        extent.write(piece, start + first)


def _join(
    members: list[Region], together: bool
) -> tuple[list[Span], list[tuple[Region, int, int]]]:
    """The transfers for these regions; and for each region, which one it is in, and where."""
    placed: list[tuple[int, int, int, Storage, int, Region]] = []
    for region in members:
        storage, start, nbytes = region.span
        if isinstance(storage, Slot):
            start, storage = storage.start + start, storage.block
        placed.append((id(storage), start, len(placed), storage, nbytes, region))
    spans: list[Span] = []
    places = []
    for _, start, _, storage, nbytes, region in sorted(placed):
        last = spans[-1] if together and spans and isinstance(region.storage, Slot) else None
        if (
            last is not None
            and last.storage is storage
            and (start - last.start) % _SLOT_ALIGNMENT == 0
            and 0 <= start - last.start - last.nbytes < _SLOT_ALIGNMENT
        ):
            spans[-1] = Span(storage, last.start, start + nbytes - last.start)
        else:
            spans.append(Span(storage, start, nbytes))
        places.append((region, len(spans) - 1, start - spans[-1].start))
    return spans, places
