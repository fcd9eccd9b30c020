"""torch modules as stages: their tensors stay the same objects, and are rebound as they move."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

import jaxcache as jc
from interop.tensors.absent import Absent, make_absent, make_present
from interop.tensors.changes import watch
from interop.tensors.framework import CPU, TORCH, layout_of
from jaxcache.memory.frameworks import Span
from jaxcache.memory.moves import destination_of
from jaxcache.memory.snapshots import restore, snapshot
from jaxcache.memory.spill import Directory
from jaxcache.memory.stages import by_owners
from jaxcache.memory.stored import Origin, Stored
from jaxcache.memory.values import Parking, check_parking
from jaxcache.memory.walk import Holder

_ON_CPU = Origin(TORCH, CPU)


def module_stages(
    modules: Mapping[str, torch.nn.Module],
    to: Parking = "host",
    *,
    onload_device: torch.device | str | int | None = None,
    directory: Directory = None,
) -> jc.Stages:
    """Offloads `modules` in place. `use` brings one to the device, and yields it.

    Parameters, buffers and gradients keep their identity, strides and ties. What changes while a
    module is in use is written back. `close` makes the modules ordinary again, on the CPU.

    Args:
        onload_device: Where the modules run. By default, each tensor goes where it is now.

    >>> stages = module_stages({"first": torch.nn.Linear(2, 3), "second": torch.nn.Linear(3, 1)})
    >>> with stages.use("first", prefetch="second") as first:
    ...     hidden = first(torch.ones(2))
    >>> with stages.use("second") as second:
    ...     second(hidden).shape
    torch.Size([1])
    """
    check_parking(to)
    if not isinstance(modules, Mapping):
        raise TypeError(f"module_stages takes a mapping from names to modules, not {type(modules)}")
    for name, module in modules.items():
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"stage {name!r} is a {type(module).__name__}, not a torch module")
    destination = destination_of(None if onload_device is None else torch.device(onload_device))
    return _Modules(dict(modules), to, destination, directory).stages


class _Place(NamedTuple):
    """Where a tensor is found."""

    stage: str
    module: torch.nn.Module
    path: str


class _Parked(NamedTuple):
    tensors: list[torch.Tensor]
    stored: list[Stored]


@dataclasses.dataclass
class _Fetched(Holder):
    source: _Parked
    versions: list[int]
    copies: list[torch.Tensor]
    changes: list[Callable[[], bool]]

    def contents(self) -> Any:
        return self.copies


class _Modules:
    """The `Cargo` of `module_stages`."""

    def __init__(
        self,
        modules: dict[str, torch.nn.Module],
        tier: Parking,
        destination: Origin | None,
        directory: Directory,
    ) -> None:
        self.names, self.modules = tuple(modules), modules
        self.tier, self.destination, self.directory = tier, destination, directory
        self.stages = jc.Stages.of(self)
        # A notebook cell that is run again must find the values, not what stands in for them.
        inside = (inner for module in modules.values() for inner in module.modules())
        for earlier in {guard.part.cargo.stages for inner in inside for guard in _guards_on(inner)}:
            earlier.close()
        tensors: dict[int, torch.Tensor] = {}
        owners: defaultdict[int, set[str]] = defaultdict(set)
        for name in modules:
            for tensor, place in self.tensors_of(name):
                _check(tensor, place, must_be_dense=True)
                tensors[id(tensor)] = tensor
                owners[id(tensor)].add(name)
        listed = list(tensors.values())
        groups = {frozenset([name]): list[int]() for name in modules}
        groups |= by_owners(listed, list(owners.values()))
        self._parts = {names: _Part(self, names) for names in groups}
        self.part_of: dict[int, _Part] = {}
        done: list[_Part] = []
        try:
            for names, members in groups.items():
                self._parts[names].park([listed[i] for i in members])
                done.append(self._parts[names])
        except BaseException:
            for part in done:
                part.dissolve(None)
            raise

    def tensors_of(self, stage: str) -> Iterator[tuple[torch.Tensor, _Place]]:
        for prefix, module in self.modules[stage].named_modules():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    place = _Place(stage, module, f"{prefix}.{name}".lstrip("."))
                    yield tensor, place
                    if tensor.is_leaf and tensor.grad is not None:
                        yield tensor.grad, place

    def parts(self, name: str) -> list["_Part"]:
        for tensor, _ in self.tensors_of(name):  # It may have been tied to another stage since.
            if part := self.part_of.get(id(tensor)):
                part.names.add(name)
        return [part for part in self._parts.values() if name in part.names]

    def own_part(self, name: str) -> "_Part":
        return self._parts[frozenset([name])]

    def value(self, name: str) -> torch.nn.Module:
        return self.modules[name]

    def contents(self) -> Any:
        return [part.contents() for part in self._parts.values()]

    def close(self) -> None:
        for part in self._parts.values():
            part.dissolve(_ON_CPU)
        self._parts, self.part_of = {}, {}


class _Part:
    """Tensors that come and go together.

    Off the device they are views of their host buffer or, if they lie on disk, `Absent`.
    """

    def __init__(self, cargo: _Modules, names: frozenset[str]) -> None:
        self.cargo, self.names = cargo, set(names)
        self._parked = _Parked([], [])
        self._bindings: list[Any] = []  # what each tensor was last bound to by this part
        self._present: _Fetched | None = None
        self._hooks: list[Any] = []

    def park(self, tensors: list[torch.Tensor]) -> None:
        """Makes `tensors`, as they are now, this part. If that fails, nothing has changed."""
        cargo = self.cargo
        stored = snapshot(
            self._sources(tensors),
            cargo.tier,
            directory=cargo.directory,
            share_below=math.inf,
            destination=cargo.destination,
        )
        kept = set(map(id, tensors))
        self._give_back([t for t in self._parked.tensors if id(t) not in kept], _ON_CPU)
        for tensor in self._parked.tensors:
            del cargo.part_of[id(tensor)]
        cargo.part_of.update(dict.fromkeys(kept, self))
        self._parked = _Parked(tensors, stored)
        self._bind_off_device()

    def fetch(self) -> _Fetched:
        parked = self._parked
        versions = _versions(parked.tensors)
        copies, buffers = restore(parked.stored, self.cargo.destination)
        return _Fetched(parked, versions, copies, [watch(buffer, span) for span, buffer in buffers])

    def enter(self, fetched: _Fetched) -> None:
        tensors = self._current()
        if not self._is_as_bound(tensors):
            self.park(tensors)
        if fetched.source is not self._parked or fetched.versions != _versions(tensors):
            fetched.copies.clear()
            fetched.changes.clear()
            fetched = self.fetch()
        self._bind(fetched.copies)
        self._present = fetched
        self._remove_guards()

    def leave(self) -> None:
        assert self._present is not None
        tensors = self._current()
        if self._is_as_bound(tensors) and not any(changed() for changed in self._present.changes):
            self._bind_off_device()
        else:
            self.park(tensors)

    def dissolve(self, destination: Origin | None) -> None:
        """Gives each tensor memory of its own again, in `destination` or where it came from."""
        self._give_back(self._parked.tensors, destination)
        self._remove_guards()
        self._parked, self._bindings, self._present = _Parked([], []), [], None

    def contents(self) -> Any:
        return self._parked.stored, self._present

    def _current(self) -> list[torch.Tensor]:
        """The part's tensors that the modules still have, and new ones of its own stage."""
        cargo, found = self.cargo, {}
        for name in self.names:
            unclaimed = self if cargo.own_part(name) is self else None
            for tensor, place in cargo.tensors_of(name):
                if cargo.part_of.get(id(tensor), unclaimed) is self:
                    if id(tensor) not in cargo.part_of:
                        _check(tensor, place, must_be_dense=False)
                    found[id(tensor)] = tensor
        kept = [found.pop(id(tensor)) for tensor in self._parked.tensors if id(tensor) in found]
        return kept + list(found.values())

    def _is_as_bound(self, tensors: list[torch.Tensor]) -> bool:
        return list(map(_binding, tensors)) == self._bindings

    def _sources(self, tensors: list[torch.Tensor]) -> list[Stored]:
        homes = {id(t): stored.origin for t, stored in zip(*self._parked, strict=True)}
        sources = []
        for tensor in tensors:
            if isinstance(tensor, Absent):
                sources.append(tensor.stored)
                continue
            view = TORCH.describe(tensor if layout_of(tensor).is_dense else TORCH.compact(tensor))
            if self._present is None and homes:  # Off the device, being on the CPU means nothing.
                home = homes.get(id(tensor)) or next(iter(homes.values()))
                view = dataclasses.replace(view, origin=home)
            sources.append(view)
        return sources

    def _give_back(self, tensors: list[torch.Tensor], destination: Origin | None) -> None:
        if self._present is None:
            copies = restore(self._sources(tensors), destination, together=False).arrays
            for tensor, copy in zip(tensors, copies, strict=True):
                make_present(tensor, copy)

    def _bind(self, data: Sequence[torch.Tensor]) -> None:
        for tensor, values in zip(self._parked.tensors, data, strict=True):
            make_present(tensor, values)
        self._bindings = list(map(_binding, self._parked.tensors))

    def _bind_off_device(self) -> None:
        cargo, (tensors, stored) = self.cargo, self._parked
        if cargo.tier == "host":
            self._bind(restore(stored, _ON_CPU, load=_in_place).arrays)
        else:
            complaint = _complaint(next(iter(self.names)))
            for tensor, values in zip(tensors, stored, strict=True):
                make_absent(tensor, values, complaint)
            self._bindings = list(map(_binding, tensors))
        self._present = None
        self._remove_guards()
        guarded: dict[torch.nn.Module, str] = {}
        for name in self.names:
            for tensor, place in cargo.tensors_of(name):
                if cargo.part_of.get(id(tensor)) is self:
                    guarded[place.module] = guarded[cargo.modules[name]] = name
        for module, name in guarded.items():
            self._hooks.append(module.register_forward_pre_hook(_Guard(self, name), prepend=True))

    def _remove_guards(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _Guard:
    """A hook that raises. It also keeps the part alive: on disk, that is the only copy."""

    def __init__(self, part: _Part, stage: str) -> None:
        self.part, self._stage = part, stage

    def __call__(self, *_: Any) -> NoReturn:
        raise RuntimeError(_complaint(self._stage))

    __reduce__ = __call__


def _complaint(stage: str) -> str:
    return (
        f"stage {stage!r} is not staged, so its tensors are offloaded: do this inside "
        f"`with stages.use({stage!r})`, or after `stages.close()`"
    )


def _guards_on(module: torch.nn.Module) -> list[_Guard]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _Guard)]


def _check(tensor: torch.Tensor, place: _Place, *, must_be_dense: bool) -> None:
    fault = TORCH.refusal(tensor)
    if fault is None and must_be_dense and not layout_of(tensor).is_dense:
        fault = "expanded or has gaps (make it contiguous)"
    if fault is not None:
        raise ValueError(
            f"{place.path!r} of stage {place.stage!r} is {fault}, and cannot be staged"
        )


def _binding(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, Absent):
        return id(tensor)
    # The storage itself, not its address, which another could be given once it is freed.
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return id(tensor), tensor.untyped_storage(), tensor.dtype, layout


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _in_place(spans: list[Span]) -> list[torch.Tensor]:
    blocks: list[Any] = [span.storage for span in spans]
    with torch.inference_mode(False):
        return [
            torch.from_numpy(block.data[start : start + nbytes])
            for block, (_, start, nbytes) in zip(blocks, spans, strict=True)
        ]
