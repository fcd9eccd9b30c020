"""Which arrays are views of the same bytes."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jaxcache.memory.frameworks import Span, framework_of
from jaxcache.memory.stored import Storage, Stored

_WIDEST_ELEMENT = 16


@dataclasses.dataclass(slots=True)
class Region:
    """Bytes that move as one, and the positions of the arrays that are views of them."""

    storage: Storage
    start: int
    stop: int
    members: list[int]

    @property
    def span(self) -> Span:
        return Span(self.storage, self.start, self.stop - self.start)


def view_of(array: Any) -> Stored:
    """An array that is not JAX's, where it lies."""
    if isinstance(array, Stored):
        return array
    framework = framework_of(array)
    assert framework is not None
    return framework.describe(array)


def regions(views: Sequence[Stored], *, touching: bool = True) -> list[Region]:
    """`views` grouped where their bytes overlap or, if `touching`, follow one another."""
    by_storage: defaultdict[Any, list[tuple[int, int, int]]] = defaultdict(list)
    for i, view in enumerate(views):
        layout = view.layout
        key = view.storage if layout.nbytes else i
        by_storage[key].append((view.offset + layout.low, view.offset + layout.high, i))
    found = []
    for extents in by_storage.values():
        last = None
        for start, stop, i in sorted(extents):
            # Arrays that follow one another in a checkpoint have nothing to do with each other.
            joins = touching and views[i].origin.framework is not None
            if last is not None and start < last.stop + joins:
                last.stop = max(last.stop, stop)
                last.members.append(i)
            else:
                found.append(last := Region(views[i].storage, start, stop, [i]))
    for region in found:
        # A wide element must still be aligned when the region has moved.
        if (
            len(region.members) > 1
            and len({views[i].encoding.itemsize for i in region.members}) > 1
        ):
            region.start -= region.start % _WIDEST_ELEMENT
    return found


def sharing(arrays: Sequence[Any]) -> list[list[int]]:
    """The positions of `arrays`, grouped so that no two groups have a byte in common."""
    strided = [i for i, array in enumerate(arrays) if is_strided(array)]
    found = regions([view_of(arrays[i]) for i in strided], touching=False)
    alone = set(range(len(arrays))).difference(strided)
    return [[strided[i] for i in region.members] for region in found] + [[i] for i in sorted(alone)]


def first_aliases(arrays: Sequence[Any]) -> list[int]:
    """For each array, the position of the first that is the same view of the same bytes."""
    first: dict[Any, int] = {}
    views = (view_of(array) if is_strided(array) else None for array in arrays)
    return [first.setdefault(x.key if x and x.size else i, i) for i, x in enumerate(views)]


def is_strided(array: Any) -> bool:
    """Whether `array` is, or was, of a framework whose arrays are views of bytes. JAX's are not."""
    if isinstance(array, Stored):
        return array.origin.framework is not None
    return framework_of(array) is not None


def is_one_view(region: Region, views: Sequence[Stored]) -> bool:
    """Whether all the arrays of `region` are the same but for their identity."""
    return len(region.members) == 1 or len({views[i].key for i in region.members}) == 1
