"""The nested inputs and outputs of a function, by path."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import KeyPath

from jaxcache import Stored
from jaxcache.memory.containers import Opened, open_container
from jaxcache.memory.walk import flatten

ARRAYS = (jax.Array, np.ndarray, np.generic, torch.Tensor, Stored, jax.ShapeDtypeStruct)


def leaves_of(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """An array that is in two places is listed twice, for another call may put two there."""
    if (opened := _opened(value)) is None:
        return {path: value}
    pairs = zip(opened.keys(), opened.children, strict=True)
    return {p: leaf for key, x in pairs for p, leaf in leaves_of(x, (*path, key)).items()}


def with_leaves(value: Any, leaves: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    if (opened := _opened(value)) is None:
        return leaves.get(path, value)
    pairs = zip(opened.keys(), opened.children, strict=True)
    return opened.build([with_leaves(x, leaves, (*path, key)) for key, x in pairs])


def register_containers(value: Any) -> None:
    """Lets JAX see into the containers of `value`, or it could not pass through `jit`."""
    if (opened := _opened(value)) is not None:
        if not jax.tree_util.is_tree_node(type(value)) and not hasattr(value, "_fields"):
            jax.tree_util.register_pytree_with_keys(type(value), _flatten, _Shell.build)
        for child in opened.children:
            register_containers(child)


def _opened(value: Any) -> Opened | None:
    return None if isinstance(value, ARRAYS) else open_container(value, _holds_arrays)


def _holds_arrays(value: Any) -> bool:
    """For a dataclass, or another container whose own code cannot be trusted to rebuild it."""
    opened = open_container(value, lambda _: True)
    return opened is not None and bool(flatten(opened.children, check=False)[0])


class _Shell:
    """A container without its leaves. A mapping's attributes are not leaves, nor is text."""

    def __init__(self, node: Any, opened: Opened) -> None:
        self._build, self.leaves = opened.build, dict[Any, Any]()
        self._parts: list[tuple[bool, Any]] = []  # a leaf's name, or a value as it is
        for key, child in zip(opened.keys(), opened.children, strict=True):
            name = jax.tree_util.keystr((key,), simple=True)
            is_attribute = isinstance(node, Mapping) and isinstance(key, jax.tree_util.GetAttrKey)
            # transformers' outputs have each item as an attribute too.
            is_leaf = name in self.leaves if is_attribute else not isinstance(child, str)
            if is_leaf:
                self.leaves.setdefault(name, (key, child))
            self._parts.append((is_leaf, name if is_leaf else child))
        self._names = tuple(self.leaves)
        self._key = self._names, *(part for _, part in self._parts if isinstance(part, str))

    def build(self, children: Any) -> Any:
        values = dict(zip(self._names, children, strict=True))
        return self._build([values[part] if is_leaf else part for is_leaf, part in self._parts])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shell) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _flatten(node: Any) -> tuple[list[Any], _Shell]:
    opened = open_container(node, lambda _: True, as_pytree=False)
    assert opened is not None
    shell = _Shell(node, opened)
    return [shell.leaves.pop(name) for name in list(shell.leaves)], shell
