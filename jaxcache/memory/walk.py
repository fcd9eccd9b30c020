"""The one walk over nested values. What is reached twice is listed once, and is shared again."""

import abc
import dataclasses
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxcache.memory import numpy_arrays  # noqa: F401 (registers NumPy)
from jaxcache.memory.containers import attributes, open_container
from jaxcache.memory.frameworks import frameworks
from jaxcache.memory.stored import Stored

MAX_DEPTH = 200

_ATOMS = (
    *(types.NoneType, str, bytes, int, float, complex, np.generic),
    *(type, types.FunctionType, types.ModuleType),
)


class Holder(abc.ABC):
    """An object that keeps arrays in its own way. The walk lists it among them, unopened."""

    @abc.abstractmethod
    def contents(self) -> Any:
        """A nested value with the arrays that it keeps, where they lie."""


class _Container(NamedTuple):
    build: Callable[[list[Any]], Any]
    children: list[int]
    keys: Callable[[], Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """A value without its arrays. Its objects are numbered, and the value itself is number 0."""

    objects: list[Any]  # those that are kept as they are
    arrays: list[int]
    containers: dict[int, _Container]  # each after its children

    def build(self, arrays: Iterable[Any]) -> Any:
        """The value, holding `arrays`."""
        objects = self.objects.copy()
        for number, array in zip(self.arrays, arrays, strict=True):
            objects[number] = array
        for number, (build, children, _) in self.containers.items():
            objects[number] = build([objects[child] for child in children])
        return objects[0]

    @functools.cached_property
    def paths(self) -> list[KeyPath]:
        """For each array, the first path that reaches it."""
        found: dict[int, KeyPath] = {}
        pending: list[tuple[int, KeyPath]] = [(0, ())]
        while pending:
            number, path = pending.pop()
            if found.setdefault(number, path) is path:
                children = self._children.get(number, {}).items()
                pending += [(child, (*path, key)) for key, child in reversed(children)]
        return [found[number] for number in self.arrays]

    def name(self, index: int) -> str:
        """How an error names array number `index`."""
        return describe(self.paths[index])

    def find(self, path: KeyPath) -> int | None:
        """The index of the array at `path`, if there is one."""
        number: int | None = 0
        for key in path:
            number = self._children.get(number, {}).get(key)
        return self._indices.get(number)

    @functools.cached_property
    def _children(self) -> dict[int | None, dict[Any, int]]:
        return {n: dict(zip(c.keys(), c.children, strict=True)) for n, c in self.containers.items()}

    @functools.cached_property
    def _indices(self) -> dict[int | None, int]:
        return {number: index for index, number in enumerate(self.arrays)}


def flatten(value: Any, *, check: bool = True) -> tuple[list[Any], Structure]:
    """The distinct arrays in `value`, and all else about it. `check` refuses any but plain ones."""
    walk = _Walk(check)
    walk.visit([value], lambda: [None])
    return walk.arrays, walk.structure


def describe(path: Sequence[Any]) -> str:
    """A path as it would be typed, for error messages."""
    return "value" + keystr(tuple(path))


class _Walk:
    def __init__(self, check: bool) -> None:
        self._check = check
        self.arrays: list[Any] = []
        self.structure = Structure([], [], {})
        self._frameworks = frameworks()
        self._leaf_types = (
            *(jax.Array, Stored, jax.ShapeDtypeStruct, Holder),
            *(framework.array_type for framework in self._frameworks),
        )
        self._refusals: dict[type, Callable[[Any], str | None] | None] = {}  # by type of array
        self._numbers: dict[int, int] = {}
        self._visited: list[Any] = []  # holding each object keeps its id from going to another
        self._ancestors: set[int] = set()
        self._trail: list[tuple[Callable[[], Sequence[Any]], list[int]]] = []

    def visit(self, nodes: Sequence[Any], keys: Callable[[], Sequence[Any]]) -> list[int]:
        """The numbers of the children of one container."""
        objects, numbers, refusals = self.structure.objects, self._numbers, self._refusals
        visited: list[int] = []
        self._visited.append(nodes)
        self._trail.append((keys, visited))
        for node in nodes:
            number = numbers.setdefault(id(node), len(objects))
            if number < len(objects):
                if number in self._ancestors:
                    raise ValueError(f"{describe(self._path())} contains itself")
            elif type(node) in refusals or self._is_array(node):
                if (refusal := refusals[type(node)]) and (kind := refusal(node)):
                    raise TypeError(f"{describe(self._path())} is {kind}, which cannot be moved")
                objects.append(None)
                self.arrays.append(node)
                self.structure.arrays.append(number)
            else:
                objects.append(node)
                if not isinstance(node, _ATOMS):
                    self._enter(node, number)
            visited.append(number)
        self._trail.pop()
        return visited

    def _is_array(self, node: Any) -> bool:
        if isinstance(node, _ATOMS) or not isinstance(node, self._leaf_types):
            return False
        owners = (f.refusal for f in self._frameworks if isinstance(node, f.array_type))
        self._refusals[type(node)] = next(owners, None) if self._check else None
        return True

    def _enter(self, node: Any, number: int) -> None:
        if len(self._trail) > MAX_DEPTH + 1:
            raise ValueError(
                f"{describe(self._path()[:8])}... is nested more than {MAX_DEPTH} deep"
            )
        if (opened := open_container(node, self._holds_arrays)) is None:
            self._refuse_hidden_arrays(node)
            return
        self.structure.objects[number] = None
        self._ancestors.add(number)
        children = self.visit(opened.children, opened.keys)
        self._ancestors.remove(number)
        self.structure.containers[number] = _Container(opened.build, children, opened.keys)

    def _path(self) -> KeyPath:
        return tuple(keys()[len(visited)] for keys, visited in self._trail[1:])

    def _refuse_hidden_arrays(self, node: Any) -> None:
        if _is_foreign_array(node):
            advice = ": `import interop` for torch's arrays, or see jc.register_framework"
        elif hasattr(type(node), "state_dict") and self._holds_arrays(node):
            advice = " that holds arrays: give its state_dict(), or see interop.module_stages"
        elif self._holds_arrays(node):
            advice = (
                " that holds arrays, and there is no rule to rebuild one: make it a dataclass, or "
                "register it with jax.tree_util.register_pytree_node"
            )
        else:
            return
        kind = f"{type(node).__module__}.{type(node).__qualname__}"
        raise TypeError(f"{describe(self._path())} is a {kind}{advice}")

    def _holds_arrays(self, node: Any) -> bool:
        seen, pending = {}, [node]
        while pending:
            item = pending.pop()
            if isinstance(item, _ATOMS) or id(item) in seen:
                continue
            if isinstance(item, self._leaf_types) or _is_foreign_array(item):
                return True
            seen[id(item)] = item
            pending.extend(_contents(item))
        return False


def _is_foreign_array(item: Any) -> bool:
    return hasattr(type(item), "__dlpack__")


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, dict | types.MappingProxyType):
        yield from item.values()
    elif isinstance(item, list | tuple | set | frozenset | deque):
        yield from item
    elif isinstance(item, functools.partial):
        yield from (item.args, item.keywords)
    yield from attributes(item).values()
