"""Which element of which earlier value each element of a small value is a copy of."""

import math

import numpy as np
from jax.extend.core import Literal, Var

from jaxcache.graph import ops
from jaxcache.graph.graph import Atom, Node, aval_of
from jaxcache.transforms.evaluation import Evaluator

_MOVES = {"broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze"}
_MOVES |= {"stack", "tile", "transpose", "unstack"}


class Origins:
    """Numbers the elements of `sources`, which are the values that were computed and not copied.

    Elements that have the same number are equal.
    """

    def __init__(self, evaluate: Evaluator) -> None:
        self._evaluate = evaluate
        self._numbers: dict[Var, np.ndarray] = {}
        self.sources: dict[Var, range] = {}
        self._count = 0

    def __call__(self, atom: Atom) -> np.ndarray:
        if isinstance(atom, Literal):
            return self._new(Var(atom.aval))
        if atom not in self._numbers:
            node = self._evaluate.ancestry.maker(atom)
            if node is None or (results := self._through(node)) is None:
                self._numbers[atom] = self._new(atom)
            else:
                self._numbers.update(zip(node.outputs, map(np.asarray, results), strict=True))
        return self._numbers[atom]

    def _through(self, node: Node) -> list[np.ndarray] | None:
        if node.op in _MOVES:
            return list(node.apply(list(map(self, node.inputs))))
        if node.op == "gather" and (indices := self._evaluate(node.inputs[1])) is not None:
            return list(node.apply([self(node.inputs[0]), indices]))
        if node.op == "scatter" and (indices := self._evaluate(node.inputs[1])) is not None:
            return list(node.apply([self(node.inputs[0]), indices, self(node.inputs[2])]))
        arrays = [atom for atom in node.inputs if aval_of(atom).ndim]
        if node.op not in ops.ELEMENTWISE or len(arrays) != 1:
            return None
        numbers = self(arrays[0])
        if node.op == "convert_element_type":
            return [numbers]
        # Copies stay equal when they are scaled alike, but are no longer copies of their source.
        ranks = np.unique(numbers, return_inverse=True)[1]
        return [self._new(node.outputs[0]).ravel()[ranks].reshape(numbers.shape)]

    def _new(self, var: Var) -> np.ndarray:
        """As floats, because a gather may fill with NaN."""
        shape = aval_of(var).shape
        self.sources[var] = numbers = range(self._count, self._count + math.prod(shape))
        self._count = numbers.stop
        return np.arange(numbers.start, numbers.stop, dtype=np.float32).reshape(shape)
