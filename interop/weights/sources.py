"""torch's side: named arrays, and what is known of the layers that they belong to."""

import dataclasses
import fnmatch
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from interop.arrays import as_stored
from interop.checkpoints.reading import WEIGHT_ENTRIES, open_checkpoint
from interop.source import Source
from interop.ties import known_ties
from jaxcache import Stored

# The architectures whose projections are transformers' Conv1D, which keeps [in, out].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")
_NAMED_LAYOUTS = ("linear", "conv1d", "conv", "conv_transpose")


@dataclasses.dataclass(frozen=True)
class Flattened:
    """The layout of a `Linear` that reads a flattened convolution with so many `channels`.

    torch flattens channels first and Flax channels last, so the inputs come in another order.
    """

    channels: int


Layout = str | Flattened | tuple[int, ...]
Layouts = Mapping[str, Layout] | None


@dataclasses.dataclass(frozen=True)
class Weights:
    """With no `arrays`, only the names are known."""

    names: list[str]
    arrays: dict[str, Stored]
    layout: Callable[[str], str | None] = lambda key: None
    omitted: dict[str, str] = dataclasses.field(default_factory=dict)  # tied to names that are here

    def has_values(self, key: str) -> bool:
        return key in self.arrays and not isinstance(self.arrays[key].storage, _NoValues)


def weights_of(source: Any) -> Weights:
    """`source` is a checkpoint, a state dict or a torch module."""
    if isinstance(source, str | os.PathLike | Source):
        arrays, folder, _ = open_checkpoint(source)
        config = folder.json("config.json", required=False)
        layout = _gpt2_layout if config.get("model_type") in _CONV1D_MODELS else lambda key: None
        omitted = {k: kept for k, kept in known_ties(arrays, config).items() if k not in arrays}
        return Weights(list(arrays), arrays, layout, omitted)
    if isinstance(source, Mapping):
        inner = [key for key in WEIGHT_ENTRIES if isinstance(source.get(key), Mapping)]
        arrays = as_stored(source[inner[0]] if len(inner) == 1 else source)
        return Weights(list(arrays), arrays)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        return _of_module(source)
    raise TypeError(f"a {type(source).__name__} is not a path, a state dict or a torch module")


class DeclaredLayouts:
    """`layouts`, in which the first glob that matches a key or its layer decides."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = dict(layouts or {})
        self.unused = set(self._layouts)
        for glob, layout in self._layouts.items():
            is_order = isinstance(layout, tuple) and sorted(layout) == list(range(len(layout)))
            if not (is_order or isinstance(layout, Flattened) or layout in _NAMED_LAYOUTS):
                raise ValueError(
                    f"layouts gives {layout!r} for {glob!r}: give {', '.join(_NAMED_LAYOUTS)}, "
                    "an interop.Flattened, or a tuple that orders the axes"
                )

    def of(self, *keys: str) -> tuple[str, Layout | None]:
        """The glob for a key, in any of its spellings, and the layout."""
        if not self._layouts:
            return "", None
        names = [name for key in keys for name in (key, key.rpartition(".")[0])]
        found = [glob for glob in self._layouts if any(fnmatch.fnmatchcase(x, glob) for x in names)]
        self.unused.difference_update(found[1:])  # as a "*" for all the rest may be
        return (found[0], self._layouts[found[0]]) if found else ("", None)


def _gpt2_layout(key: str) -> str:
    return "conv1d" if key.split(".")[-2:-1] in ([name] for name in _CONV1D_LAYERS) else "linear"


def _of_module(module: Any) -> Weights:
    import torch
    from torch import nn

    from interop.tensors.dtypes import numpy_dtype

    state = module.state_dict(keep_vars=True)
    tensors = {name: x for name, x in state.items() if isinstance(x, torch.Tensor)}
    for name, x in tensors.items():
        if x.is_meta:
            dtype = numpy_dtype(x.dtype)
            tensors[name] = Stored(_NoValues(id(x), name), 0, tuple(x.shape), dtype, dtype)  # type: ignore[assignment]
    layouts = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.modules.conv._ConvNd):
            layouts[path] = "conv_transpose" if layer.transposed else "conv"
        elif any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__):
            layouts[path] = "conv1d"
        elif isinstance(layer, nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
            layouts[path] = "linear"

    def layout(key: str) -> str | None:
        return layouts.get(key.partition("parametrizations.")[0].rpartition(".")[0])

    return Weights(list(tensors), as_stored(tensors), layout)


@dataclasses.dataclass(frozen=True)
class _NoValues:
    """The storage of a meta tensor, which can still say what shape is wanted."""

    tensor: int
    name: str = dataclasses.field(compare=False)
    tier: Literal["host"] = "host"

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        raise ValueError(f"{self.name!r} is a meta tensor, and has no values to read")
