"""Run and train models that do not fit in accelerator memory, in JAX."""

from typing import TYPE_CHECKING, Any

from jaxcache import kv, transforms
from jaxcache.generation.generate import generate
from jaxcache.generation.model import Model
from jaxcache.memory.checkpoints import restore, save
from jaxcache.memory.frameworks import Framework, register_framework
from jaxcache.memory.intermediates import IntermediatesCache
from jaxcache.memory.report import Report, report
from jaxcache.memory.stages import Stages
from jaxcache.memory.stored import Stored
from jaxcache.memory.values import Packed, offload, onload, pack
from jaxcache.streaming.initialisation import init
from jaxcache.streaming.plan import BudgetError, Plan
from jaxcache.streaming.stream import Stream, stream

if TYPE_CHECKING:
    from jaxcache.models.multi_head import MultiHeadAttention

__all__ = [
    "BudgetError",
    "Framework",
    "IntermediatesCache",
    "Model",
    "MultiHeadAttention",
    "Packed",
    "Plan",
    "Report",
    "Stages",
    "Stored",
    "Stream",
    "generate",
    "init",
    "kv",
    "offload",
    "onload",
    "pack",
    "register_framework",
    "report",
    "restore",
    "save",
    "stream",
    "transforms",
]


def __getattr__(name: str) -> Any:
    if name != "MultiHeadAttention":
        raise AttributeError(f"module 'jaxcache' has no attribute {name!r}")
    from jaxcache.models.multi_head import MultiHeadAttention  # flax is slow to import

    return MultiHeadAttention
