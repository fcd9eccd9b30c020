"""torch modules as stages: which of their tensors belong to which part."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import jaxcache as jc
from interop.tensors.framework import TORCH, layout_of
from interop.tensors.module_part import ON_CPU, Members, ModulePart, Refusal
from interop.tensors.stand_ins import Guarded
from jaxcache.memory.moves import destination_of
from jaxcache.memory.spill import Directory
from jaxcache.memory.stages import by_owners
from jaxcache.memory.stored import Origin
from jaxcache.memory.values import Parking, check_parking


def module_stages(
    modules: Mapping[str, torch.nn.Module],
    to: Parking = "host",
    *,
    onload_device: torch.device | str | int | None = None,
    directory: Directory = None,
) -> jc.Stages:
    """Offloads torch `modules` in place, as `jc.Stages` whose `use` brings one to the device.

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


class _Modules:
    """The `Cargo` of `module_stages`."""

    def __init__(
        self,
        modules: dict[str, torch.nn.Module],
        tier: Parking,
        destination: Origin | None,
        directory: Directory,
    ) -> None:
        self.names, self._modules = tuple(modules), modules
        self.tier, self.destination, self.directory = tier, destination, directory
        self.stages = jc.Stages.of(self)
        tensors: dict[int, torch.Tensor] = {}
        owners: defaultdict[int, set[str]] = defaultdict(set)
        earlier: set[Any] = set()
        for name in modules:
            for module, tensor in self._tensors_of(name):
                self._check(name, module, tensor, must_be_dense=True)
                tensors[id(tensor)] = tensor
                owners[id(tensor)].add(name)
                hooks = module._forward_pre_hooks.values()
                earlier.update(hook.part.owner for hook in hooks if isinstance(hook, Refusal))
        # A notebook cell that is run again must find the values, not what stands in for them.
        for cargo in earlier:
            cargo.stages.close()

        # A stage's own part takes any tensor that the stage gains.
        self._own = {name: ModulePart(self) for name in modules}
        self._stages_of = {part: {name} for name, part in self._own.items()}
        self._part_of: dict[int, tuple[ModulePart, torch.Tensor]] = {}
        listed = list(tensors.values())
        for names, positions in by_owners(listed, list(owners.values())).items():
            part = ModulePart(self) if len(names) > 1 else self._own[next(iter(names))]
            self._stages_of[part] = set(names)
            self._part_of.update((id(listed[i]), (part, listed[i])) for i in positions)
        try:
            for part in self._stages_of:
                part.park(self.members(part))
        except BaseException:
            for part in self._stages_of:
                part.dissolve(None)
            raise

    def parts(self, name: str) -> list[ModulePart]:
        if len(self.names) > 1:  # It may have been tied to another stage since.
            for _, tensor in self._tensors_of(name):
                if found := self._part_of.get(id(tensor)):
                    self._stages_of[found[0]].add(name)
        return [part for part, names in self._stages_of.items() if name in names]

    def members(self, part: ModulePart) -> Members:
        tensors, modules = {}, {}
        for name in self.names:
            if name not in self._stages_of[part]:
                continue
            for module, tensor in self._tensors_of(name):
                if (key := id(tensor)) not in self._part_of and self._own[name] is part:
                    self._check(name, module, tensor, must_be_dense=False)
                    self._part_of[key] = part, tensor
                if key in self._part_of and self._part_of[key][0] is part:
                    tensors[key] = tensor
                    modules[module] = modules[self._modules[name]] = name
        for gone in set(map(id, part.tensors)).difference(tensors):
            self._part_of.pop(gone, None)
        return Members(list(tensors.values()), modules)

    def value(self, name: str) -> torch.nn.Module:
        return self._modules[name]

    def contents(self) -> Any:
        return [part.contents() for part in self._stages_of]

    def close(self) -> None:
        for part in self._stages_of:
            part.dissolve(ON_CPU)
        self._own, self._stages_of, self._part_of = {}, {}, {}

    def _tensors_of(self, stage: str) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
        for module in self._modules[stage].modules():
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    yield module, tensor
                    if tensor.is_leaf and (grad := tensor.grad) is not None:
                        yield module, grad

    def _check(
        self, stage: str, module: torch.nn.Module, tensor: torch.Tensor, *, must_be_dense: bool
    ) -> None:
        fault = None
        if isinstance(module, torch.jit.ScriptModule):
            fault = "in a ScriptModule, which takes no hooks"
        elif not isinstance(tensor, Guarded):
            fault = TORCH.refusal(tensor)
            if fault is None and must_be_dense and not layout_of(tensor).is_dense:
                fault = "expanded or has gaps (make it contiguous)"
        if fault is not None:
            root = self._modules[stage]
            named = (*root.named_parameters(), *root.named_buffers())
            path = next((repr(name) for name, found in named if found is tensor), "a gradient")
            raise ValueError(f"{path} of stage {stage!r} is {fault}, and cannot be staged")
