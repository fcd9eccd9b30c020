"""Laying out scans over layers, and branches, so that each layer can have a cache of its own."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.graph.control import branch_for, split_operands
from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node
from jaxcache.transforms.evaluation import Evaluator
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module

_LONGEST = 1024  # above the depth of any model


def unroll_layers(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """Leaves the scans that run along the tokens, and those that never touch a token."""
    total, holds = 0, module.sizes.holds
    while True:  # once for each level of nesting
        evaluate = Evaluator(graph)

        def unroll(
            editor: Editor, node: Node, evaluate: Evaluator = evaluate
        ) -> Sequence[Atom] | None:
            shapes = (getattr(x.aval, "shape", ()) for x in (*node.inputs, *node.outputs))
            if node.op not in ("scan", "cond") or not any(any(map(holds, x)) for x in shapes):
                return None
            if node.op == "cond":
                return _branches(editor, node, evaluate)
            length = node.params["length"]
            return _steps(editor, node) if 0 < length <= _LONGEST and not holds(length) else None

        graph, count = rewrite(graph, unroll)
        if not count:
            return graph, Info.of(total)
        total += count


def _steps(editor: Editor, node: Node) -> list[Atom]:
    (fixed,), carried, stacked = split_operands(node, node.inputs)
    order = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
    made: dict[int, Sequence[Atom]] = {}
    for i in order:
        rows = editor.call(functools.partial(_rows, i), *stacked)
        results = editor.inline(node.bodies[0], *fixed, *carried, *rows)
        carried, made[i] = list(results[: len(carried)]), results[len(carried) :]
    stacks = zip(*(made[i] for i in sorted(made)), strict=True)
    return [*carried, *(editor.call(lambda *x: jnp.stack(x), *rows)[0] for rows in stacks)]


def _rows(index: int, *stacks: jax.Array) -> list[jax.Array]:
    return [lax.index_in_dim(stack, index, keepdims=False) for stack in stacks]


def _branches(editor: Editor, node: Node, evaluate: Evaluator) -> Sequence[Atom] | None:
    """The branch that is taken, if that is known. Otherwise all run, and one is chosen."""
    index, *operands = node.inputs
    if node.params.get("branches_platforms"):
        branch = branch_for(node, jax.default_backend())
        return editor.inline(branch, *operands) if branch else None
    if (known := evaluate(index)) is not None:
        return editor.inline(node.bodies[known.clip(0, len(node.bodies) - 1)], *operands)
    if node.eqn.effects:
        return None
    cases = zip(*(editor.inline(body, *operands) for body in node.bodies), strict=True)
    return [editor.call(lax.select_n, index, *case)[0] for case in cases]
