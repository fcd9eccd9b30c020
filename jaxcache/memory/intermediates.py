"""`IntermediatesCache`: batches that wait off the device between the layers of a model."""

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any, final

from rpds import HashTrieMap

from jaxcache.memory.batch_store import BatchStore
from jaxcache.memory.buffers import Recycler
from jaxcache.memory.capacity import free_host_bytes
from jaxcache.memory.containers import open_container
from jaxcache.memory.interrupts import uninterrupted
from jaxcache.memory.moves import destination_of
from jaxcache.memory.progress import batches_bar
from jaxcache.memory.report import Report, report
from jaxcache.memory.sizes import Size, parse_size
from jaxcache.memory.spill import Directory
from jaxcache.memory.threads import Prefetcher
from jaxcache.memory.values import Parking, check_parking
from jaxcache.memory.walk import Holder, flatten

Names = str | int | Iterable[Hashable] | None


@final
class IntermediatesCache(Holder):
    """Offloaded batches of named values. It never changes: each edit returns another cache.

    A batch is a mapping, or a list or tuple, whose values are named by their positions.

    Args:
        onload_device: Where fetched arrays go, at any depth: what `onload` takes as `to`.
        to: The tier for the batches.
        host_memory: Bounds what this cache and those made from it hold on the host together. The
            rest goes to disk. By default, most of the free RAM.
        directory: Where spill files go.

    >>> import jax.numpy as jnp
    >>> cache = IntermediatesCache.from_dataloader({"x": jnp.full(2, i)} for i in range(3))
    >>> cache = cache.map(lambda batch: {"x": batch["x"] + 10})
    >>> len(cache), cache.fetch(2)
    (3, {'x': Array([12, 12], dtype=int32, weak_type=True)})
    """

    def __init__(
        self,
        onload_device: Any = None,
        to: Parking = "host",
        *,
        host_memory: Size | None = None,
        directory: Directory = None,
    ) -> None:
        check_parking(to)
        budget = free_host_bytes() * 4 // 5 if host_memory is None else parse_size(host_memory)
        self._store = BatchStore(budget * (to == "host"), destination_of(onload_device), directory)
        self._batches: HashTrieMap[int, Any] = HashTrieMap()

    @classmethod
    def from_dataloader(
        cls,
        batches: Iterable[Any],
        onload_device: Any = None,
        to: Parking = "host",
        *,
        host_memory: Size | None = None,
        directory: Directory = None,
        progress: bool = True,
    ) -> "IntermediatesCache":
        """A cache of snapshots of `batches`, which may be any iterable."""
        cache = cls(onload_device, to, host_memory=host_memory, directory=directory)
        with batches_bar(batches, "Caching", progress) as bar:
            for batch in bar:
                cache = cache.append(batch)
        return cache

    def fetch(self, index: int, names: Names = None) -> Any:
        """Batch `index`, onloaded: in its own container or, given `names`, a dict of those."""
        return self._store.get(self._select(self._position(index), _listed(names)))

    def update(self, index: int, values: Mapping[Any, Any]) -> "IntermediatesCache":
        """The cache with `values` added to batch `index`, in place of any of the same names."""
        index = self._position(index)
        if not isinstance(values, Mapping):
            raise TypeError(f"new values come as a dict, not as a {type(values).__name__}")
        return self._with(index, _merged(self._batches[index], self._store.put(dict(values))))

    def delete(self, index: int, names: Names = None) -> "IntermediatesCache":
        """The cache without the named values of batch `index`, or without all of them."""
        index = self._position(index)
        gone = _entries(self._select(index, _listed(names)))
        batch = self._batches[index]
        is_editable = isinstance(batch, MutableMapping) and not dataclasses.is_dataclass(batch)
        kept = _copied(batch) if is_editable else dict(_entries(batch))
        for name in gone:
            del kept[name]
        return self._with(index, kept)

    def append(self, values: Any) -> "IntermediatesCache":
        """The cache with one more batch."""
        if not isinstance(values, Mapping | list | tuple):
            raise TypeError(
                f"batch {len(self)} is a {type(values).__name__}: give a mapping, a list or a "
                "tuple, as in {'x': batch}"
            )
        return self._with(len(self), self._store.put(values))

    def iter(self, names: Names = None, prefetch: int = 2) -> Generator[Any, None, None]:
        """Each batch as `fetch` gives it, while threads fetch the next `prefetch` of them."""
        if operator.index(prefetch) < 0:
            raise ValueError(f"prefetch={prefetch} is not a number of batches")
        fetch = functools.partial(self.fetch, names=_listed(names))
        return _in_turn(functools.partial(Recycler().call, fetch), len(self), prefetch)

    def map(
        self,
        layer: Callable[[Any], Mapping[Any, Any]],
        names: Names = None,
        prefetch: int = 2,
        *,
        progress: bool = True,
    ) -> "IntermediatesCache":
        """The cache with each batch updated by `layer(batch)`, which returns a dict."""
        cache, names = self, _listed(names)
        with (
            contextlib.closing(self.iter(names, prefetch)) as batches,
            batches_bar(batches, "Mapping", progress, len(self)) as bar,
        ):
            for index, batch in enumerate(bar):
                self._store.note_copies(self._select(index, names), batch)
                cache = cache.update(index, layer(batch))
        return cache

    def size(self) -> Report:
        """The bytes in each tier."""
        return report(self)

    def contents(self) -> list[Any]:
        return list(self._batches.values())

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Generator[Any, None, None]:
        return self.iter()

    def __getitem__(self, index: int) -> Any:
        return self.fetch(index)

    def __repr__(self) -> str:
        return f"IntermediatesCache of {len(self)} batches\n{self.size()}"

    def _position(self, index: int) -> int:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no batch {index}: the cache has {len(self)}")
        return index % len(self)

    def _select(self, index: int, names: list[Hashable] | None) -> Any:
        if names is None:
            return self._batches[index]
        entries = _entries(self._batches[index])
        for name in names:
            if name not in entries:
                raise KeyError(f"batch {index} has no {name!r}, only {list(entries)}")
        return {name: entries[name] for name in names}

    def _with(self, index: int, batch: Any) -> "IntermediatesCache":
        cache = object.__new__(type(self))
        cache._store, cache._batches = self._store, self._batches.insert(index, batch)
        return cache


def _listed(names: Names) -> list[Hashable] | None:
    return None if names is None else [names] if isinstance(names, str | int) else list(names)


def _entries(batch: Any) -> Mapping[Any, Any]:
    return batch if isinstance(batch, Mapping) else dict(enumerate(batch))


def _copied(batch: Any) -> Any:
    """`batch` in new containers."""
    arrays, structure = flatten(batch)
    return copy.deepcopy(batch) if (result := structure.build(arrays)) is batch else result


def _merged(batch: Any, values: dict[Any, Any]) -> Any:
    """`batch` with `values`: in its own container if that can hold them, or else in a dict."""
    if type(batch) is dict:
        return batch | values
    if isinstance(batch, MutableMapping):
        result = _copied(batch)
        for name, value in values.items():
            result[name] = value
        return result
    entries = {**_entries(batch), **values}
    if isinstance(batch, Mapping) or len(entries) > len(batch):
        return entries
    opened = open_container(batch, lambda _: True)
    assert opened is not None
    return opened.build([*entries.values(), *opened.children[len(batch) :]])


def _in_turn(fetch: Callable[[int], Any], count: int, depth: int) -> Generator[Any, None, None]:
    if not depth:
        yield from map(fetch, range(count))
        return
    pending: collections.deque[Future[Any]] = collections.deque()

    def batch(index: int) -> Any:
        with uninterrupted():
            for upcoming in range(index + len(pending), min(index + depth + 1, count)):
                pending.append(prefetcher.submit(functools.partial(fetch, upcoming)))
            return pending.popleft().result()

    with contextlib.closing(Prefetcher()) as prefetcher:
        yield from map(batch, range(count))
