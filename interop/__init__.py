"""PyTorch for jaxcache: tensors and modules and, with no need of torch, checkpoints and models."""

import importlib
from typing import TYPE_CHECKING, Any

import jaxcache
from interop.checkpoint import read_checkpoint
from interop.models import load_model
from interop.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from interop.tensors.capture import capture_inputs
    from interop.tensors.convert import to_jax, to_torch
    from interop.tensors.modules import module_stages

__all__ = [
    "Tokenizer",
    "capture_inputs",
    "load_model",
    "load_tokenizer",
    "module_stages",
    "read_checkpoint",
    "to_jax",
    "to_torch",
]

_NEEDING_TORCH = {
    "capture_inputs": "capture",
    "module_stages": "modules",
    "to_jax": "convert",
    "to_torch": "convert",
}


def _with_torch(module: str) -> Any:
    return importlib.import_module(f"interop.tensors.{module}")


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module 'interop' has no attribute {name!r}")
    return getattr(_with_torch(_NEEDING_TORCH[name]), name)


def __dir__() -> list[str]:
    return __all__


jaxcache.register_framework("torch", lambda: _with_torch("framework").TORCH)
