"""PyTorch for jaxcache: tensors and modules and, with no need of torch, checkpoints and models."""

import importlib
from typing import TYPE_CHECKING, Any

import jaxcache
from interop.checkpoints.reading import read_checkpoint
from interop.checkpoints.writing import write_checkpoint
from interop.models import load_model
from interop.tokenizer import Tokenizer, load_tokenizer
from interop.weights.rules import Stack
from interop.weights.sources import Flattened

if TYPE_CHECKING:
    from interop.functions.function import to_function
    from interop.tensors.capture import capture_inputs
    from interop.tensors.convert import to_jax, to_torch
    from interop.tensors.modules import module_stages
    from interop.unported import model_factory
    from interop.weights.comparison import Comparison, compare
    from interop.weights.loading import load_into
    from interop.weights.saving import state_dict

__all__ = [
    "Comparison",
    "Flattened",
    "Stack",
    "Tokenizer",
    "capture_inputs",
    "compare",
    "load_into",
    "load_model",
    "load_tokenizer",
    "model_factory",
    "module_stages",
    "read_checkpoint",
    "state_dict",
    "to_function",
    "to_jax",
    "to_torch",
    "write_checkpoint",
]

# These import torch or flax, so they load when they are first asked for.
_LAZY = {
    "Comparison": "weights.comparison",
    "capture_inputs": "tensors.capture",
    "compare": "weights.comparison",
    "load_into": "weights.loading",
    "model_factory": "unported",
    "module_stages": "tensors.modules",
    "state_dict": "weights.saving",
    "to_function": "functions.function",
    "to_jax": "tensors.convert",
    "to_torch": "tensors.convert",
}


def _imported(module: str) -> Any:
    return importlib.import_module(f"interop.{module}")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'interop' has no attribute {name!r}")
    return getattr(_imported(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__


jaxcache.register_framework("torch", lambda: _imported("tensors.framework").TORCH)
