"""What goes into and comes out of each layer of a torch module that has weights."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from interop.arrays import stored_view
from interop.weights.leaves import join
from interop.weights.recording import Call
from jaxcache.memory.walk import flatten


class TorchCall(NamedTuple):
    name: str
    keys: list[str]  # of the layer's own weights
    is_conv: bool
    values: Call

    @property
    def width(self) -> int:
        return self.values.outputs[0].shape[1 if self.is_conv else -1]


def record_torch(
    module: torch.nn.Module, args: Any, kwargs: Any
) -> tuple[list[np.ndarray], list[TorchCall]]:
    """Runs `module` for inference, and leaves it unchanged. Returns its outputs too."""
    calls: list[TorchCall] = []

    def hook_for(name: str, keys: list[str]) -> Any:
        def hook(layer: Any, inputs: Any, output: Any) -> None:
            values = Call(_first(inputs), _first(output), getattr(layer, "eps", None))
            calls.append(TorchCall(name, keys, isinstance(layer, _CONVOLUTION), values))

        return hook

    with contextlib.ExitStack() as stack:
        for name, layer in module.named_modules():
            stack.callback(setattr, layer, "training", layer.training)
            if (keys := _own_keys(layer)) and ".parametrizations." not in f".{name}.":
                hook = hook_for(name, [join(name, key) for key in keys])
                stack.enter_context(layer.register_forward_hook(hook))
        device = next(module.parameters(), torch.empty(0)).device
        if device.type == "cuda":  # cuDNN would round fp32 to TF32
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        tensors, structure = flatten((args, kwargs))
        args, kwargs = structure.build([tensor.to(device) for tensor in tensors])
        with torch.no_grad():
            output = module.eval()(*args, **kwargs)
    return _first(output), calls


_CONVOLUTION = torch.nn.modules.conv._ConvNd


def _own_keys(layer: torch.nn.Module) -> list[str]:
    own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    normed = getattr(layer, "parametrizations", {})
    return [name for name, _ in own] + [f"parametrizations.{name}.original1" for name in normed]


def _first(value: Any) -> list[np.ndarray]:
    """A copy of the first tensor in `value`, if any: a later layer may change it in place."""
    if isinstance(value, torch.Tensor):
        return [stored_view(value.detach().cpu(), "an activation").read()]
    if dataclasses.is_dataclass(value) and not isinstance(value, dict):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    items = value.values() if isinstance(value, dict) else value
    return (
        next(filter(None, map(_first, items)), []) if isinstance(value, dict | tuple | list) else []
    )
