"""Telling when two graphs do the same work."""

from collections.abc import Hashable

import numpy as np
from jax.extend.core import Literal, Var

from jaxcache.graph.graph import BODY_PARAMS, Atom, Graph, Node


def fingerprint(graph: Graph) -> Hashable:
    """A key that is equal for graphs that differ only in the identity of their variables."""
    numbers: dict[Var, int] = {}

    def name(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    return (
        tuple(map(name, graph.inputs)),
        tuple((name(var), id(value)) for var, value in graph.constants.items()),
        tuple((_operation(n), *map(name, (*n.inputs, *n.outputs))) for n in graph.nodes),
        tuple(map(name, graph.outputs)),
    )


def _operation(node: Node) -> Hashable:
    # Jaxprs compare by identity, so those of control flow are replaced by their fingerprints.
    skipped = BODY_PARAMS.get(node.op, ())
    params = tuple(item for item in node.params.items() if item[0] not in skipped)
    bodies = tuple(map(fingerprint, node.bodies)) if skipped else ()
    return node.eqn.primitive, params, bodies, node.eqn.ctx
