"""The one walk over nested values.

JAX's own tree functions will not do here: they sort dict keys, pass over unregistered dataclasses
and untie an object that is reached twice, such as a shared NNX variable.
"""

import copy
import dataclasses
import functools
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, keystr

from jaxcache.memory.stored import Stored

MAX_DEPTH = 200

_ARRAYS = (jax.Array, np.ndarray, Stored, jax.ShapeDtypeStruct)
_ATOMS = (
    *(types.NoneType, str, bytes, int, float, complex, np.generic),
    *(type, types.FunctionType, types.ModuleType),
)

_Children = list[tuple[Any, Any]]
_Rebuild = Callable[[list[Any]], Any]


def map_arrays(fn: Callable[[KeyPath, Any], Any], value: Any) -> Any:
    """A copy of `value` with `fn(path, array)` for each array. What was shared stays shared."""
    # Holding each visited object keeps its id from being given to another.
    done: dict[int, tuple[Any, Any]] = {}
    ancestors: set[int] = set()

    def visit(path: KeyPath, node: Any) -> Any:
        if isinstance(node, _ATOMS):
            return node
        if id(node) not in done:
            done[id(node)] = (
                node,
                fn(path, node) if isinstance(node, _ARRAYS) else enter(path, node),
            )
        return done[id(node)][1]

    def enter(path: KeyPath, node: Any) -> Any:
        if id(node) in ancestors:
            raise ValueError(f"{describe(path)} contains itself")
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{describe(path[:8])}... is nested more than {MAX_DEPTH} deep")
        if (opened := _open(node)) is None:
            _refuse_hidden_arrays(path, node)
            return node
        children, rebuild = opened
        ancestors.add(id(node))
        results = [visit((*path, key), child) for key, child in children]
        ancestors.remove(id(node))
        return rebuild(results)

    return visit((), value)


def arrays_in(value: Any) -> list[tuple[KeyPath, Any]]:
    """Each distinct array in `value`, with the first path that reaches it."""
    found = []

    def collect(path: KeyPath, array: Any) -> Any:
        found.append((path, array))
        return array

    map_arrays(collect, value)
    return found


def replace_arrays(value: Any, arrays: Iterable[Any]) -> Any:
    """A copy of `value` that holds `arrays`, given in the order of `arrays_in`."""
    remaining = iter(arrays)
    return map_arrays(lambda path, array: next(remaining), value)


def describe(path: Sequence[Any]) -> str:
    """A path as it would be typed, for error messages."""
    return "value" + keystr(tuple(path))


def _open(node: Any) -> tuple[_Children, _Rebuild] | None:
    """The children of a container and how to build its like, or None for any other object."""
    if isinstance(node, dict | UserDict):
        return [(DictKey(k), v) for k, v in node.items()], lambda new: _refill(node, new)
    if jax.tree_util.is_tree_node(type(node)):
        is_root = iter([False])  # `node` may be its own child, so identity cannot tell.
        leaves, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(is_root, True))
        return [(path[0], child) for path, child in leaves], functools.partial(
            jax.tree.unflatten, treedef
        )
    if dataclasses.is_dataclass(node):
        names = [f.name for f in dataclasses.fields(node) if hasattr(node, f.name)]
        children = [(GetAttrKey(name), getattr(node, name)) for name in names]
        return children, lambda new: _reassign(node, dict(zip(names, new, strict=True)))
    return None


def _refill(mapping: Any, values: list[Any]) -> Any:
    result = copy.copy(mapping)
    for key, value in zip(mapping.keys(), values, strict=True):
        result[key] = value
    return result


def _reassign(instance: Any, fields: dict[str, Any]) -> Any:
    # Not `dataclasses.replace`: that runs `__post_init__` again, on offloaded arrays.
    result = copy.copy(instance)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def _refuse_hidden_arrays(path: KeyPath, node: Any) -> None:
    """Raises if an object that the walk cannot open is an array, or holds one at any depth."""
    kind = f"{type(node).__module__}.{type(node).__qualname__}"
    if hasattr(node, "__dlpack__"):
        raise TypeError(f"{describe(path)} is a {kind}: convert it to a JAX or NumPy array first")
    seen, pending = {}, [node]
    while pending:
        item = pending.pop()
        if isinstance(item, _ATOMS) or id(item) in seen:
            continue
        if isinstance(item, _ARRAYS) or hasattr(item, "__dlpack__"):
            raise TypeError(
                f"{describe(path)} is a {kind} that holds arrays, and there is no rule to rebuild "
                "one: make it a dataclass, or register it with jax.tree_util.register_pytree_node"
            )
        seen[id(item)] = item
        pending.extend(_contents(item))


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, dict | types.MappingProxyType):
        yield from item.values()
    elif isinstance(item, list | tuple | set | frozenset | deque):
        yield from item
    yield object.__getstate__(item)  # its attributes, slotted or not
