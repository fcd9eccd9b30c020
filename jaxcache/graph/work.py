"""Rough times for operations and transfers, on an accelerator of the H100's class.

They rank choices and explain a plan. Only their ratios matter to the planner.
"""

import math

from jaxcache.graph import ops
from jaxcache.graph.graph import Graph, Node, aval_of, nbytes

FLOPS_PER_SECOND = 5e14  # at 16 bits; half of it at 32
MEMORY_BYTES_PER_SECOND = 3e12
LINK_BYTES_PER_SECOND = 5e10  # each way
DISK_BYTES_PER_SECOND = 3e9


def seconds(node: Node) -> float:
    """A `while` counts as one round, and a `cond` as its longest branch."""
    if node.bodies and node.op not in ops.UPDATES:
        return max(map(graph_seconds, node.bodies)) * node.params.get("length", 1)
    if node.op in ops.VIEWS or node.op in ops.GENERATORS:
        return 0
    moving = sum(map(nbytes, node.outputs if node.op != "reduce_sum" else node.inputs))
    if node.op not in ops.CONTRACTIONS:
        return moving / MEMORY_BYTES_PER_SECOND
    left, right, result = map(aval_of, (*node.inputs[:2], node.outputs[0]))
    if node.op == "dot_general":
        terms = math.prod(left.shape[i] for i in node.params["dimension_numbers"][0][0])
    else:
        terms = right.size // max(right.shape[node.params["dimension_numbers"].rhs_spec[0]], 1)
    flops = 2 * terms * nbytes(node.outputs[0]) / result.dtype.itemsize
    moving += sum(map(nbytes, node.inputs))
    return max(flops * left.dtype.itemsize / 2 / FLOPS_PER_SECOND, moving / MEMORY_BYTES_PER_SECOND)


def graph_seconds(graph: Graph) -> float:
    return sum(map(seconds, graph.nodes))
