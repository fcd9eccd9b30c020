"""A module's tensors: those that a checkpoint has, and those that the module computes."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from interop.aten.registry import jax_dtype
from interop.functions.snapshot import Snapshot
from interop.tensors.convert import to_jax


class State:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.snapshot = module, Snapshot(module)
        self._saved = {
            k: x for k, x in module.state_dict(keep_vars=True).items() if torch.is_tensor(x)
        }
        named = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        by_tensor: defaultdict[int, list[str]] = defaultdict(list)
        for name, tensor in self._saved.items():
            by_tensor[id(tensor)].append(name)
        # For each attribute's path, the names in a checkpoint: several if it is tied.
        self.names = {path: by_tensor[id(x)] for path, x in named if id(x) in by_tensor}
        self._likes = {name: (x.shape, x.dtype) for name, x in self._saved.items()}
        self.buffers = frozenset(
            names[0]
            for names in self.names.values()
            if not isinstance(self._saved[names[0]], torch.nn.Parameter)
        )

    def weights(self) -> dict[str, Any]:
        """Each tensor once."""
        first = {names[0] for names in self.names.values()}
        tensors = {
            k: x.float() if _is_batch_count(k, x) else x
            for k, x in self._saved.items()
            if k in first
        }
        arrays = to_jax({name: x for name, x in tensors.items() if not x.is_meta})
        return {
            name: jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) if x.is_meta else arrays[name]
            for name, x in tensors.items()
        }

    def holds(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        return any(x.untyped_storage() is storage for x in self._saved.values())

    def take(self, weights: Mapping[str, Any], paths: Collection[str]) -> list[jax.Array]:
        """The array for each of `paths`, under any of its names and in the module's dtype."""
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"the weights come first, as a dict, and not a {type(weights).__name__}"
            )
        arrays, faults = [], []
        for names in map(self.names.__getitem__, paths):
            shape, dtype = self._likes[names[0]]
            if (name := next(filter(weights.__contains__, names), None)) is None:
                faults.append(f"{names[0]!r} is missing")
            elif isinstance(array := weights[name], jax.ShapeDtypeStruct):
                faults.append(f"{name!r} has no values: see interop.read_checkpoint")
            elif array.shape != shape:
                faults.append(f"{name!r} is {array.shape}, not {tuple(shape)}")
            else:
                array = jnp.asarray(array, jax_dtype(dtype))
                arrays.append(jax.lax.stop_gradient(array) if names[0] in self.buffers else array)
        if faults:
            raise ValueError(
                f"the weights do not fit the module: {'; '.join(dict.fromkeys(faults))}"
            )
        return arrays

    def computed(self, path: str) -> jax.Array:
        """A buffer that is in no checkpoint, such as RoPE's frequencies."""
        if not (buffer := self.module.get_buffer(path)).is_meta:
            return to_jax(buffer)
        owner, _, name = path.rpartition(".")
        layer = self.module.get_submodule(owner)
        blank = float("nan") if buffer.is_floating_point() else -1
        # transformers, too, builds a model on the meta device and fills these afterwards.
        parts = owner.split(".")
        models = (self.module.get_submodule(".".join(parts[:i])) for i in range(len(parts), -1, -1))
        fill = next(
            (model._init_weights for model in models if hasattr(model, "_init_weights")), id
        )
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.callback(layer._buffers.update, dict(layer._buffers))
            layer._buffers[name] = torch.full_like(buffer, blank, device="cpu")
            fill(layer)  # type: ignore[operator]
            value: Any = layer._buffers[name]
        if value.is_meta or (value.isnan() | (value == blank)).all():
            raise ValueError(
                f"{path!r} is a meta buffer that no checkpoint holds: build the module with only "
                "its parameters on the meta device, as accelerate's init_empty_weights does"
            )
        return to_jax(value)


def held_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters, buffers and tensor attributes, by path."""
    return {
        f"{prefix}.{name}".lstrip("."): x
        for prefix, layer in module.named_modules(remove_duplicate=False)
        for name, x in (vars(layer) | layer._parameters | layer._buffers).items()
        if isinstance(x, torch.Tensor)
    }


def _is_batch_count(name: str, x: torch.Tensor) -> bool:
    """Batch norm's count is given as a float while that is exact, so that `jax.grad` takes it."""
    return name.rpartition(".")[2] == "num_batches_tracked" and (x.is_meta or int(x) < 1 << 24)
