"""The operations that keep a layer of the cache, in a graph for one token."""

import abc
import enum
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from jaxcache import kv
from jaxcache.graph.graph import Graph, Node
from jaxcache.transforms.axes import Places
from jaxcache.transforms.module import Argument

MATCHED = "attention", "delay", "recurrence"  # the operations that wait for their cached form


class Level(enum.IntEnum):
    """How often a value differs, and so how many of `[batch, tokens]` stand before its own axes."""

    ONCE, ROW, TOKEN = range(3)

    @classmethod
    def of(cls, places: Places) -> "Level":
        return max(
            (cls.TOKEN if place.is_tokens else cls.ROW for place in places), default=cls.ONCE
        )


class Stateful(abc.ABC):
    """It sees all rows and tokens of a step at once. Its results differ for each token."""

    levels: Sequence[Level]  # of its operands

    @abc.abstractmethod
    def init(self, batch: int, max_length: int, kind: Any) -> Any: ...

    @abc.abstractmethod
    def __call__(self, layer: Any, step: kv.Step, /, *args: Any, **kwargs: Any) -> Any:
        """The results, and the new layer."""


def stateful(node: Node) -> Stateful | None:
    operation = node.params.get("operation")
    return operation if isinstance(operation, Stateful) else None


def spare_of(kind: Any) -> int:
    """As for the built-in Mamba, a `kv.Recurrent` says how many tokens can be taken back."""
    return kind.spare if isinstance(kind, kv.Recurrent) else 0


def levels_in(graph: Graph) -> dict[Var, Level]:
    """Of the values that are not the same throughout."""
    arguments = (var for var in graph.inputs if isinstance(var, Argument))
    levels: dict[Var, Level] = {var: Level.of(var.places) for var in arguments}
    for node in graph.nodes:
        level = max((levels.get(var, Level.ONCE) for var in node.reads), default=Level.ONCE)
        is_along = node.op in MATCHED or stateful(node)
        levels.update(dict.fromkeys(node.outputs, Level.TOKEN if is_along else level))
    return {var: level for var, level in levels.items() if level}
