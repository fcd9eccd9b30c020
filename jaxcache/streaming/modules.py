"""Flax NNX modules as arguments: shared variables stay shared, and changes are written back."""

import sys
from collections.abc import Mapping
from typing import Any

import jax


def variables_in(tree: Any) -> dict[int, Any]:
    """The NNX variables in `tree`, by the position of their value among its leaves."""
    # flax is slow to import, and a caller who has modules has imported it.
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    found, position = {}, 0
    for node in _nodes(tree)[0]:
        count = len(jax.tree.leaves(node))
        if isinstance(node, nnx.Variable):
            found.update(dict.fromkeys(range(position, position + count), node))
        position += count
    return found


def ties(tree: Any) -> tuple[int, ...]:
    """For each variable or other leaf of `tree`, the first that is the same variable."""
    nnx, first = sys.modules["flax.nnx"], dict[int, int]()
    return tuple(
        first.setdefault(id(node), i) if isinstance(node, nnx.Variable) else i
        for i, node in enumerate(_nodes(tree)[0])
    )


def tie(tree: Any, leaders: tuple[int, ...]) -> Any:
    """`tree` with the `ties` that it lost when JAX made a variable for each place."""
    nodes, treedef = _nodes(tree)
    return treedef.unflatten([nodes[leader] for leader in leaders])


def write_back(variables: Mapping[int, Any], updates: Mapping[int, Any]) -> None:
    """Gives each variable its new leaves."""
    first_position = {id(variables[i]): i for i in reversed(variables)}
    for first in {first_position[id(variables[i])] for i in updates}:
        leaves, treedef = jax.tree.flatten(variables[first].get_raw_value())
        new = [updates.get(i, leaf) for i, leaf in enumerate(leaves, first)]
        variables[first].set_raw_value(jax.tree.unflatten(treedef, new))


def _nodes(tree: Any) -> tuple[list[Any], Any]:
    nnx = sys.modules["flax.nnx"]
    # A `State` outside any module is the functional form: passed by value, as under `jax.jit`.
    outer = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Pytree | nnx.State))
    by_value = {id(node) for node in outer if isinstance(node, nnx.State)}
    return jax.tree.flatten(
        tree, lambda node: isinstance(node, nnx.Variable) or id(node) in by_value
    )
