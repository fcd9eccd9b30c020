"""Run models that do not fit in accelerator memory, in JAX."""

from jaxcache import kv
from jaxcache.generation.generate import generate
from jaxcache.generation.model import Model
from jaxcache.memory.moves import offload, onload
from jaxcache.memory.report import Report, report
from jaxcache.memory.stored import Stored
from jaxcache.streaming.plan import BudgetError, Plan
from jaxcache.streaming.stream import Stream, stream

__all__ = [
    "BudgetError",
    "Model",
    "Plan",
    "Report",
    "Stored",
    "Stream",
    "generate",
    "kv",
    "offload",
    "onload",
    "report",
    "stream",
]
