"""Laying out scans over layers, and branches, so that each layer can have a cache of its own."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.graph.control import branch_for, split_operands
from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node
from jaxcache.transforms.evaluation import Evaluator
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module

_MOST_STEPS = 1024  # at one level of nesting, which is above the depth of any model


def unroll_layers(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """Leaves the scans that run along the tokens, and those that never touch a token."""
    total = 0
    while True:
        graph, count = _unroll_one_level(graph, module.sizes.holds)
        if not count:
            return graph, Info.of(total)
        total += count


def _unroll_one_level(graph: Graph, is_of_tokens: Callable[[int], bool]) -> tuple[Graph, int]:
    def touches_tokens(node: Node) -> bool:
        shapes = (getattr(x.aval, "shape", ()) for x in (*node.inputs, *node.outputs))
        return any(is_of_tokens(size) for shape in shapes for size in shape)

    def layers(node: Node) -> int:
        length = node.params["length"] if node.op == "scan" and touches_tokens(node) else 0
        return 0 if length > _MOST_STEPS or is_of_tokens(length) else length

    # So many steps are not layers, but perhaps blocks of tokens, whose loops multiply.
    is_few, evaluate = sum(map(layers, graph.nodes)) <= _MOST_STEPS, Evaluator(graph)

    def unroll(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op == "cond" and touches_tokens(node):
            return _branches(editor, node, evaluate)
        return _steps(editor, node) if is_few and layers(node) else None

    return rewrite(graph, unroll)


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
