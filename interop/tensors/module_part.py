"""Tensors of torch modules that come and go together. They stay the same objects throughout."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from interop.tensors.changes import watch
from interop.tensors.framework import CPU, TORCH, layout_of
from interop.tensors.stand_ins import guard, make_absent, rebind, unguard
from jaxcache.memory.frameworks import Span
from jaxcache.memory.snapshots import Restoration, snapshot
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Origin, Stored
from jaxcache.memory.values import Parking
from jaxcache.memory.walk import Holder

ON_CPU = Origin(TORCH, CPU)


class Members(NamedTuple):
    tensors: list[torch.Tensor]
    modules: dict[torch.nn.Module, str]  # those that cannot run without them, and their stages


class Owner(Protocol):
    tier: Parking
    destination: Origin | None
    directory: Directory

    def members(self, part: "ModulePart") -> Members:
        """What belongs to `part` now."""


@dataclasses.dataclass
class _Fetched(Holder):
    edition: int
    copies: list[torch.Tensor]
    changes: list[Callable[[], bool]]

    def contents(self) -> Any:
        return self.copies


class ModulePart:
    """Off the device its tensors are views of their host buffer or, if on disk, absent."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.tensors: list[torch.Tensor] = []
        self._stored: list[Stored] = []
        self._restoration = Restoration([], None)
        self._on_host: list[torch.Tensor] = []
        self._edition = 0  # goes up when the values off the device may have changed
        self._present: _Fetched | None = None
        self._hooks: list[Any] = []

    def park(self, members: Members) -> None:
        """Makes `members`, as they are now, this part. A failure to store them changes nothing."""
        owner = self.owner
        stored = snapshot(
            self._sources(members.tensors),
            owner.tier,
            directory=owner.directory,
            share_below=math.inf,
            destination=owner.destination,
        )
        kept = set(map(id, members.tensors))
        self._give_back([tensor for tensor in self.tensors if id(tensor) not in kept], ON_CPU)
        self.tensors, self._stored = members.tensors, stored
        self._restoration = Restoration(stored, owner.destination)
        self._edition += 1
        if owner.tier == "host":
            self._on_host = Restoration(stored, ON_CPU).run(_in_place).arrays
        self._send_off(members.modules)

    def prefetch(self) -> Callable[[], _Fetched]:
        if self.owner.tier == "host":  # where its tensors can be written to while the copy waits
            for tensor in self.tensors:
                guard(tensor, self._touch, tensor.shape)
        return functools.partial(_fetch, self._restoration, self._edition)

    def enter(self, fetched: _Fetched | None) -> None:
        members = self.owner.members(self)
        if self.owner.tier == "host" and fetched is not None:
            for tensor in self.tensors:
                unguard(tensor)
        if not self._is_bound_to(self._on_host, members.tensors):
            self.park(members)
        if fetched is not None and fetched.edition != self._edition:
            fetched.copies, fetched.changes, fetched = [], [], None
        fetched = fetched or _fetch(self._restoration, self._edition)
        for tensor, copy in zip(self.tensors, fetched.copies, strict=True):
            rebind(tensor, copy)
        self._present = fetched
        self._remove_hooks()

    def leave(self) -> None:
        assert self._present is not None
        members, changes = self.owner.members(self), self._present.changes
        if self._is_bound_to(self._present.copies, members.tensors) and not any(
            c() for c in changes
        ):
            self._send_off(members.modules)
        else:
            self.park(members)

    def dissolve(self, destination: Origin | None) -> None:
        """Gives each tensor memory of its own again, in `destination` or where it came from."""
        self._give_back(self.tensors, destination)
        self._remove_hooks()

    def contents(self) -> Any:
        return self._stored, self._present

    def _touch(self) -> None:
        self._edition += 1
        for tensor in self.tensors:
            unguard(tensor)

    def _is_bound_to(self, data: Sequence[torch.Tensor], tensors: list[torch.Tensor]) -> bool:
        """Whether `tensors` are still the part's own, and views of `data` if it has any."""
        if list(map(id, tensors)) != list(map(id, self.tensors)):
            return False
        return all(
            a.dtype is b.dtype and a.device == b.device and a.is_set_to(b)
            for a, b in zip(tensors, data, strict=False)
        )

    def _sources(self, tensors: list[torch.Tensor]) -> list[Stored]:
        known = {} if self._present else dict(zip(map(id, self.tensors), self._stored, strict=True))
        sources = []
        for tensor in tensors:
            if self.owner.tier == "disk" and id(tensor) in known:
                sources.append(known[id(tensor)])
                continue
            view = TORCH.describe(tensor if layout_of(tensor).is_dense else TORCH.compact(tensor))
            if known:  # Off the device, being on the CPU says nothing of where a tensor belongs.
                view = dataclasses.replace(
                    view, origin=known.get(id(tensor), self._stored[0]).origin
                )
            sources.append(view)
        return sources

    def _give_back(self, tensors: list[torch.Tensor], destination: Origin | None) -> None:
        if self._present is None:
            copies = Restoration(self._sources(tensors), destination, together=False).run().arrays
            for tensor, copy in zip(tensors, copies, strict=True):
                rebind(tensor, copy)

    def _send_off(self, modules: dict[torch.nn.Module, str]) -> None:
        if self.owner.tier == "host":
            for tensor, view in zip(self.tensors, self._on_host, strict=True):
                rebind(tensor, view)
        else:
            complaint = _complaint(next(iter(modules.values()), ""))
            for tensor in self.tensors:
                make_absent(tensor, complaint)
        self._present = None
        self._remove_hooks()
        refusals = {stage: Refusal(self, stage) for stage in set(modules.values())}
        self._hooks = [
            module.register_forward_pre_hook(refusals[stage], prepend=True)
            for module, stage in modules.items()
        ]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class Refusal:
    """A hook that raises. It also keeps the part alive: on disk, that is the only copy."""

    def __init__(self, part: ModulePart, stage: str) -> None:
        self.part, self._stage = part, stage

    def __call__(self, *_: Any) -> NoReturn:
        raise RuntimeError(_complaint(self._stage))

    __reduce__ = __call__


def _complaint(stage: str) -> str:
    return (
        f"stage {stage!r} is not staged, so its tensors are offloaded: do this inside "
        f"`with stages.use({stage!r})`, or after `stages.close()`"
    )


def _fetch(restoration: Restoration, edition: int) -> _Fetched:
    copies, buffers = restoration.run()
    return _Fetched(edition, copies, [watch(buffer, span) for span, buffer in buffers])


def _in_place(spans: list[Span]) -> list[torch.Tensor]:
    blocks: list[Any] = [span.storage for span in spans]
    with torch.inference_mode(False):
        return [
            torch.from_numpy(block.data[start : start + nbytes])
            for block, (_, start, nbytes) in zip(blocks, spans, strict=True)
        ]
