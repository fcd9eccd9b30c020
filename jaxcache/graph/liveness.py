"""The memory that a graph needs for the values it makes, allowing for XLA's fusion."""

import itertools
from collections import defaultdict
from collections.abc import Collection

import jax
from jax.extend.core import Var

from jaxcache.graph import ops
from jaxcache.graph.control import split_operands
from jaxcache.graph.graph import Graph, Node, aval_of, nbytes, variables
from jaxcache.graph.splits import gathered_bytes

# Operations that XLA computes inside their consumer's loop, so that their result is never stored.
_FUSIBLE = ops.ELEMENTWISE | ops.GENERATORS | {"bitcast_convert_type", "slice", "transpose"}


def device_bytes(var: Var) -> int:
    on_host = getattr(var.aval, "memory_space", None) == jax.memory.Space.Host
    return 0 if on_host else nbytes(var)


def peak_bytes(graph: Graph, *, writable: Collection[Var] = (), free: Collection[Var] = ()) -> int:
    """The most bytes that values made by `graph` hold at one time, its outputs included.

    `writable` inputs may be updated in place. `free` values go into buffers counted elsewhere.
    """
    end = len(graph.nodes)
    fused = _fused(graph)
    # The last step at which each value is read. A fused value is read where its consumer runs.
    last = dict.fromkeys(variables(graph.outputs), end)
    for step, node in reversed(list(enumerate(graph.nodes))):
        runs_at = last.get(node.outputs[0], step) if node in fused else step
        for var in node.reads:
            last[var] = max(last.get(var, 0), runs_at)

    changes = [0] * (end + 2)
    inside: dict[tuple[Graph, ...], int] = {}
    held: dict[Var, int] = dict.fromkeys(writable, 0)
    for step, node in enumerate(graph.nodes):
        if node in fused:
            continue
        for var in node.outputs:
            operand = node.inputs[0] if node.op in ops.UPDATES else None
            in_place = isinstance(operand, Var) and operand in held and last[operand] == step
            held[var] = held[operand] if in_place else device_bytes(var)  # type: ignore[index]
            if var in free:
                held[var] = 0
            changes[step + 1 if in_place else step] += held[var]
            changes[last.get(var, step) + 1] -= held[var]
        if node.bodies and node.bodies not in inside:
            inside[node.bodies] = max(_bytes_inside(node, body) for body in node.bodies)
        scratch = inside[node.bodies] if node.bodies else gathered_bytes(node)
        changes[step] += scratch
        changes[step + 1] -= scratch
    return max(itertools.accumulate(changes))


def _bytes_inside(node: Node, body: Graph) -> int:
    """What running `body` takes on top of the node's own outputs."""
    if node.op in ("scan", "while"):
        rows = split_operands(node, body.inputs).stacked if node.op == "scan" else []
        own = peak_bytes(body, writable=body.inputs) + sum(map(nbytes, rows))
    else:
        own = peak_bytes(body, free=variables(body.outputs))
    return own + sum(map(nbytes, body.constants))


def _fused(graph: Graph) -> set[Node]:
    """The nodes whose result takes no memory of its own."""
    consumers: defaultdict[Var, list[Node]] = defaultdict(list)
    outputs = set(variables(graph.outputs))
    fused: set[Node] = set()
    loops: set[Node] = set()  # nodes that can compute an operand as they go
    for node in reversed(graph.nodes):
        inner = len(node.outputs) == 1 and node.outputs[0] not in outputs
        users = consumers[node.outputs[0]] if inner else []
        absorbed = inner and all(user in loops for user in users)
        if node.op in ops.VIEWS:
            if inner:
                fused.add(node)
            if not inner or (absorbed and len(users) == 1):
                loops.add(node)
        elif node.op in _FUSIBLE:
            loops.add(node)
            # A generator costs nothing to repeat, so it fuses into any number of consumers.
            if (absorbed and (len(users) == 1 or node.op in ops.GENERATORS)) or _folds(node, users):
                fused.add(node)
        elif node.op in ops.REDUCTIONS:
            loops.add(node)
        for var in node.reads:
            consumers[var].append(node)
    return fused


def _folds(node: Node, users: list[Node]) -> bool:
    """Whether `node` transposes a matrix only for products, which can read it either way."""
    is_matrix = node.op == "transpose" and aval_of(node.outputs[0]).ndim == 2
    return is_matrix and bool(users) and all(user.op == "dot_general" for user in users)
