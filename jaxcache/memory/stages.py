"""`Stages`: values that take turns on the device."""

import contextlib
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, Self, final

import jax

from jaxcache.memory.frameworks import framework_of
from jaxcache.memory.interrupts import uninterrupted
from jaxcache.memory.moves import destination_of
from jaxcache.memory.regions import sharing
from jaxcache.memory.report import report
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Origin
from jaxcache.memory.threads import Prefetcher
from jaxcache.memory.tiers import tier_of
from jaxcache.memory.values import Packed, Parking, check_parking, movable, onload_to, pack_for
from jaxcache.memory.walk import Holder


class Part(Protocol):
    """The arrays that one set of stages has in common. They come and go together."""

    def prefetch(self) -> Callable[[], Any]:
        """What another thread calls to copy them to the device. The result may go unused."""

    def enter(self, fetched: Any) -> None:
        """Puts them on the device. `fetched` is None unless they were prefetched."""

    def leave(self) -> None:
        """Frees the device's copies. If it raises, they are still there."""


class Cargo(Protocol):
    """What the stages are: nested values here, and torch modules in `interop`."""

    @property
    def names(self) -> Sequence[str]: ...

    def parts(self, name: str) -> Sequence[Part]: ...

    def value(self, name: str) -> Any:
        """What `use` yields, once the stage's parts have entered."""

    def contents(self) -> Any: ...

    def close(self) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class _Block:
    wanted: list[Part]
    awaited: list[Part]  # which it prefetches


@final
class Stages(Holder):
    """Named values, packed on the host or on disk, that are on the device only while in use.

    Arrays that stages share are stored once, and are on the device once. `onload_device` is what
    `onload` takes as `to`.

    >>> import jax.numpy as jnp
    >>> stages = Stages({"encoder": {"w": jnp.eye(2)}, "decoder": {"w": 2 * jnp.eye(2)}})
    >>> x = jnp.ones(2)
    >>> with stages.use("encoder", prefetch="decoder") as params:
    ...     x = x @ params["w"]
    >>> with stages.use("decoder") as params:
    ...     x @ params["w"]
    Array([2., 2.], dtype=float32)
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        to: Parking = "host",
        *,
        onload_device: Any = None,
        directory: Directory = None,
    ) -> None:
        self._start(_Values(values, to, destination_of(onload_device), directory))

    @classmethod
    def of(cls, cargo: Cargo) -> Self:
        """Stages of something other than nested values."""
        stages = cls.__new__(cls)
        stages._start(cargo)
        return stages

    def _start(self, cargo: Cargo) -> None:
        self._cargo = cargo
        self._lock = threading.RLock()
        self._closed = False
        self._present: set[Part] = set()
        self._blocks: set[_Block] = set()  # those that are open
        self._ahead: dict[Part, Future[Any]] = {}
        self._prefetcher = Prefetcher()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._cargo.names)

    @contextlib.contextmanager
    def use(self, *names: str, prefetch: str | Iterable[str] | None = None) -> Iterator[Any]:
        """Yields the named stage on the device, or a tuple of several, and frees it on exit.

        The stages in `prefetch` are fetched meanwhile. They stay until the next `use`, which
        drops them if it has no need of them.
        """
        if not names:
            raise TypeError(f"use takes the names of stages: there are {self.names}")
        upcoming = [prefetch] if isinstance(prefetch, str) else list(prefetch or ())
        with self._lock:
            block = _Block(self._parts(names), self._parts(upcoming))
        try:
            with self._lock, uninterrupted():
                self._blocks.add(block)
                self._bring(block.wanted, block.awaited)
                values = tuple(map(self._cargo.value, names))
            yield values if len(names) > 1 else values[0]
            self._end(block)  # A Ctrl-C may come just before this holds it back.
        finally:
            self._end(block)

    def close(self) -> None:
        """Drops what was prefetched, and ends the stages' use. Modules become ordinary again."""
        with self._lock, uninterrupted():
            if self._blocks:
                raise RuntimeError("a stage is in use: close after its block")
            if not self._closed:
                self._drop_unwanted()
                self._prefetcher.close()
                self._cargo.close()
                self._closed = True

    def contents(self) -> Any:
        with self._lock, uninterrupted():
            fetched = [future.result() for future in self._ahead.values() if not future.exception()]
            return self._cargo.contents(), fetched

    def __repr__(self) -> str:
        return f"Stages{self.names}\n{report(self)}"

    def _parts(self, names: Iterable[str]) -> list[Part]:
        if self._closed:
            raise RuntimeError("these stages are closed")
        parts: list[Part] = []
        for name in names:
            if name not in self._cargo.names:
                raise KeyError(f"there is no stage {name!r}, only {self.names}")
            parts += self._cargo.parts(name)
        return list(dict.fromkeys(parts))

    def _bring(self, wanted: list[Part], awaited: list[Part]) -> None:
        self._drop_unwanted()
        for part in wanted:
            if part not in self._present:
                part.enter(self._ahead.pop(part).result() if part in self._ahead else None)
                self._present.add(part)
        for part in awaited:
            if part not in self._present and part not in self._ahead:
                self._ahead[part] = self._prefetcher.submit(part.prefetch())

    def _end(self, block: _Block) -> None:
        if block not in self._blocks:
            return
        with self._lock, uninterrupted(), contextlib.ExitStack() as each:
            self._blocks.remove(block)
            others = (other.wanted for other in self._blocks)
            for part in self._present.intersection(block.wanted).difference(*others):
                each.callback(self._leave, part)

    def _drop_unwanted(self) -> None:
        needed = (block.wanted + block.awaited for block in self._blocks)
        for part in set(self._ahead).difference(*needed):
            if not (future := self._ahead.pop(part)).cancel():
                future.exception()  # waits, so that its memory is free before more is taken

    def _leave(self, part: Part) -> None:
        part.leave()
        self._present.remove(part)


def by_owners(arrays: Sequence[Any], owners: Sequence[set[str]]) -> dict[frozenset[str], list[int]]:
    """The positions of `arrays`, by the stages that need them or a view of the same bytes."""
    parts: defaultdict[frozenset[str], list[int]] = defaultdict(list)
    for group in sharing(arrays):
        parts[frozenset().union(*(owners[i] for i in group))] += group
    return parts


class _PackedPart:
    def __init__(self, packed: Packed, destination: Origin | None) -> None:
        self.packed = packed
        self.arrays: dict[str, Any] = {}  # while it is on the device
        self._destination = destination

    def prefetch(self) -> Callable[[], Any]:
        return functools.partial(onload_to, self._destination, self.packed)

    def enter(self, fetched: Any) -> None:
        self.arrays = self.prefetch()() if fetched is None else fetched

    def leave(self) -> None:
        # The name after `as` outlives its block, and would keep them all.
        for array in self.arrays.values():
            if framework := framework_of(array):
                framework.release(array)
            elif not array.is_deleted() and tier_of(array) == "device":  # else it is the stored one
                array.delete()
        self.arrays = {}


class _Values:
    def __init__(
        self, values: Any, to: Parking, destination: Origin | None, directory: Directory
    ) -> None:
        check_parking(to)
        if not isinstance(values, Mapping):
            raise TypeError(f"Stages takes a mapping from names to values, not a {type(values)}")
        self.names = tuple(values)
        self._stages = {}
        arrays: dict[int, Any] = {}
        labels: dict[int, str] = {}
        owners: defaultdict[int, set[str]] = defaultdict(set)
        for name, value in values.items():
            own, structure = movable({name: value})
            for i, array in enumerate(own):
                arrays[id(array)] = array
                # Errors show the label. Keys may print alike, so the number keeps it unique.
                path = jax.tree_util.keystr(structure.paths[i])
                labels.setdefault(id(array), f"{len(labels)}: {path}")
                owners[id(array)].add(name)
            self._stages[name] = structure, [labels[id(array)] for array in own]
        keys = list(arrays)
        self._parts = {}
        for names, members in by_owners(list(arrays.values()), list(owners.values())).items():
            part = {labels[keys[i]]: arrays[keys[i]] for i in members}
            self._parts[names] = _PackedPart(
                pack_for(destination, part, to, directory), destination
            )

    def parts(self, name: str) -> list[_PackedPart]:
        return [part for names, part in self._parts.items() if name in names]

    def value(self, name: str) -> Any:
        structure, labels = self._stages[name]
        arrays = {label: x for part in self.parts(name) for label, x in part.arrays.items()}
        return structure.build([arrays[label] for label in labels])[name]

    def contents(self) -> Any:
        return [(part.packed, part.arrays) for part in self._parts.values()]

    def close(self) -> None:
        self._parts = {}
