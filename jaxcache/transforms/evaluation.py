"""Computing the values of a graph that do not depend on the text."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxcache.graph.editing import Ancestry
from jaxcache.graph.graph import Atom, Graph, aval_of, look_up
from jaxcache.memory.values import onload
from jaxcache.transforms.module import Argument, Weight

_LARGEST = 1 << 27  # elements


class Evaluator:
    """For positions that count from 0. Weights are read only if they are in `params`."""

    def __init__(self, graph: Graph, params: Mapping[str, Any] | None = None) -> None:
        self.ancestry = Ancestry(graph)
        self._constants, self._params = graph.constants, params or {}
        self._values: dict[Var, Any] = {}

    def __call__(self, atom: Atom) -> np.ndarray | None:
        """None for a value that cannot be known, or is too large."""
        if isinstance(atom, Literal):
            return np.asarray(atom.val, aval_of(atom).dtype)
        values = self._values
        part = self.ancestry.behind([atom], lambda node: node.outputs[0] not in values)
        sizes = (math.prod(aval_of(var).shape) for node in part.nodes for var in node.outputs)
        if max(sizes, default=0) > _LARGEST or not all(map(self._is_known, part.inputs)):
            return None
        values |= {var: self._leaf(var) for var in part.inputs if var not in values}
        for node in part.nodes:
            values.update(zip(node.outputs, node.apply(look_up(values, node.inputs)), strict=True))
        return np.asarray(values[atom])

    def _is_known(self, var: Var) -> bool:
        if isinstance(var, Weight):
            return not isinstance(self._params.get(var.name), jax.ShapeDtypeStruct | None)
        return not isinstance(var, Argument) or (var.is_positions and var.index is not None)

    def _leaf(self, var: Var) -> Any:
        if isinstance(var, Argument):
            shape = aval_of(var).shape
            return np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
        return onload(self._params[var.name] if isinstance(var, Weight) else self._constants[var])
