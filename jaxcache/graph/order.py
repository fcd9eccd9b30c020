"""Putting the preparation of an argument, such as a cast, next to its use."""

import dataclasses

from jax.extend.core import Var

from jaxcache.graph import ops
from jaxcache.graph.graph import Graph, Node, nbytes


def preparations(graph: Graph) -> set[Node]:
    """The nodes that only rework arguments, and can run at any time."""
    known, found = {*graph.inputs, *graph.constants}, set()
    for node in graph.nodes:
        if known.issuperset(node.reads) and _can_wait(node):
            known.update(node.outputs)
            found.add(node)
    return found


def delay_preparation(graph: Graph) -> Graph:
    """`graph` with each node that only reworks arguments moved to just before its first use.

    A function that casts all its weights on its first line would otherwise hold them all.
    """
    depth = dict.fromkeys((*graph.inputs, *graph.constants), 0)
    delayed: dict[Var, Node] = {}
    ordered: dict[Node, None] = {}

    def emit(wanted: list[Node]) -> None:
        while wanted:
            node = wanted[-1]
            missing = [v for v in node.reads if v in delayed and delayed[v] not in ordered]
            if missing:
                # The deepest operand goes first, so that a shallow one does not wait through it.
                wanted.append(delayed[max(missing, key=depth.__getitem__)])
            else:
                ordered[wanted.pop()] = None

    prepared = preparations(graph)
    for node in graph.nodes:
        if node in prepared:
            level = 1 + max((depth[var] for var in node.reads), default=0)
            depth.update(dict.fromkeys(node.outputs, level))
            delayed.update(dict.fromkeys(node.outputs, node))
        else:
            emit([node])
    emit([node for node in reversed(graph.nodes) if node not in ordered])
    return dataclasses.replace(graph, nodes=tuple(ordered))


def _can_wait(node: Node) -> bool:
    """Control flow and effects keep their order, and so does a product, unless it expands."""
    if node.eqn.effects or node.bodies:
        return False
    expands = sum(map(nbytes, node.outputs)) > sum(map(nbytes, node.inputs))
    return expands or node.op not in ops.CONTRACTIONS
