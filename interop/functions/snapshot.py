"""A module as it was when it was converted, for it may be traced again later."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._layers = [(layer, _attributes(vars(layer))) for layer in module.modules()]
        # `module.half()` and `module.to()` change a parameter's `data`, and not an alias of it.
        self._aliases = {
            id(x): x.detach()
            for x in (*module.parameters(), *module.buffers())
            if not torch.nn.parameter.is_lazy(x)
        }

    @contextlib.contextmanager
    def restored(self, is_traced: bool) -> Iterator[None]:
        """If it `is_traced`, meta tensors are on the CPU, in memory that is never touched.

        Left on the meta device, they would take there the constants that the module makes.
        """
        stand_ins: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as stack:
            for layer, attributes in self._layers:
                stack.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__dict__", _attributes(attributes))
                tensors: Any
                for tensors in layer._parameters, layer._buffers:
                    for name, old in list(tensors.items()):
                        if id(old) in self._aliases:
                            if id(old) not in stand_ins:
                                stand_ins[id(old)] = self._stand_in(old, is_traced)
                            tensors[name] = stand_ins[id(old)]
            yield

    def _stand_in(self, old: torch.Tensor, is_traced: bool) -> torch.Tensor:
        new = self._aliases[id(old)]
        if is_traced and (new.is_meta or new.is_inference()):
            new = torch.empty_like(new, device="cpu" if new.is_meta else new.device)
        elif (new.dtype, new.device, new.shape) == (old.dtype, old.device, old.shape):
            return old
        is_parameter = isinstance(old, torch.nn.Parameter)
        return torch.nn.Parameter(new, old.requires_grad) if is_parameter else new


def _attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(x) if isinstance(x, dict | list | set) else x
        for name, x in attributes.items()
    }
