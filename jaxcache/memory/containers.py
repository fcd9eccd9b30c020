"""Taking one container apart, and building its like.

JAX's own tree functions serve only for registered types: they sort dict keys and pass over other
containers. A container's own constructor is never run, as it would be run on offloaded arrays.
"""

import dataclasses
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey


class Opened(NamedTuple):
    """Neither function holds on to the container or its children."""

    children: Sequence[Any]
    build: Callable[[list[Any]], Any]
    keys: Callable[[], Sequence[Any]]  # the path entry of each child


def open_container(
    node: Any, holds_arrays: Callable[[Any], bool], *, as_pytree: bool = True
) -> Opened | None:
    """The parts of `node`, or None if it is no container, or is an object with nothing to move."""
    kind = type(node)
    if kind is list or kind is tuple:
        return Opened(node, kind, functools.partial(_positions, len(node)))
    if kind is dict or kind is types.MappingProxyType:
        keys = tuple(node)
        return Opened(
            list(node.values()),
            lambda values: kind(dict(zip(keys, values, strict=True))),
            lambda: list(map(DictKey, keys)),
        )
    if isinstance(node, dict):
        return _open_dict(node)
    if isinstance(node, Mapping) and (backing := _backing_dict(node)):
        return _open_wrapper(node, backing)
    is_dataclass = dataclasses.is_dataclass(kind)
    runs_code = _is_named(node) or (is_dataclass and hasattr(kind, "__post_init__"))
    if as_pytree and jax.tree_util.is_tree_node(kind) and not runs_code:
        return _open_pytree(node)
    if isinstance(node, list | deque) or _is_named(node):
        return _open_sequence(node)
    if (is_dataclass or isinstance(node, Mapping | Sequence)) and holds_arrays(node):
        if isinstance(node, tuple):
            return _open_sequence(node)
        return _with_attributes(node, Opened((), lambda _: object.__new__(kind), tuple))
    return None


def attributes(node: Any) -> dict[str, Any]:
    """An object's attributes, slotted or not."""
    state = object.__getstate__(node)
    if isinstance(state, tuple):
        return (state[0] or {}) | state[1]
    return state or {}  # type: ignore[return-value]


def _positions(count: int) -> list[Any]:
    return list(map(SequenceKey, range(count)))


def _is_named(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _open_pytree(node: Any) -> Opened:
    is_root = iter([False])  # `node` may be its own child, so identity cannot tell.
    treedef: Any
    leaves, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(is_root, True))
    keys, order = [path[0] for path, _ in leaves], list(getattr(node, "__dict__", ()))

    def build(values: list[Any]) -> Any:
        result = treedef.unflatten(values)
        found = getattr(result, "__dict__", {})
        for name in filter(found.__contains__, order):  # NNX sorts its attributes
            found[name] = found.pop(name)
        return result

    return Opened([child for _, child in leaves], build, lambda: keys)


def _open_sequence(node: Any) -> Opened:
    kind, maxlen = type(node), getattr(node, "maxlen", None)

    def build(values: list[Any]) -> Any:
        if hasattr(kind, "n_sequence_fields"):  # written in C, as the results of torch.max are
            return kind(values)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, values)
        if issubclass(kind, deque):
            deque.__init__(result := deque.__new__(kind), values, maxlen)
            return result
        list.extend(items := list.__new__(kind), values)
        return items

    keys: Callable[[], Sequence[Any]] = functools.partial(_positions, len(node))
    if _is_named(node):
        keys = lambda: list(map(GetAttrKey, kind._fields))  # noqa: E731
    return _with_attributes(node, Opened(list(node), build, keys))


def _open_dict(node: Any) -> Opened:
    kind, factory = type(node), node.default_factory if isinstance(node, defaultdict) else None
    base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
    keys, is_own_namespace = tuple(base.keys(node)), getattr(node, "__dict__", None) is node

    def build(values: list[Any]) -> Any:
        result = base.__new__(kind)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(result, key, value)
        if factory is not None:
            object.__setattr__(result, "default_factory", factory)
        if is_own_namespace:
            object.__setattr__(result, "__dict__", result)
        return result

    opened = Opened(list(base.values(node)), build, lambda: list(map(DictKey, keys)))
    return opened if is_own_namespace else _with_attributes(node, opened)


def _backing_dict(node: Mapping[Any, Any]) -> str | None:
    """The attribute that holds the items of a mapping such as `UserDict` or `FrozenDict`."""
    found = (
        name for name, x in attributes(node).items() if type(x) is dict and list(x) == list(node)
    )
    return next(found, None)


def _open_wrapper(node: Any, backing: str) -> Opened:
    kind, items = type(node), attributes(node)[backing]
    keys = tuple(items)

    def build(values: list[Any]) -> Any:
        result = object.__new__(kind)
        object.__setattr__(result, backing, dict(zip(keys, values, strict=True)))
        return result

    opened = Opened(list(items.values()), build, lambda: list(map(DictKey, keys)))
    return _with_attributes(node, opened, skip=backing)


def _with_attributes(node: Any, opened: Opened, skip: str | None = None) -> Opened:
    """`opened` with the attributes of `node` as further children."""
    found = {name: value for name, value in attributes(node).items() if name != skip}
    names, (children, build_items, keys) = tuple(found), opened
    count = len(children)

    def build(values: list[Any]) -> Any:
        result = build_items(values[:count])
        for name, value in zip(names, values[count:], strict=True):
            if isinstance(getattr(type(result), name, None), types.MemberDescriptorType):
                object.__setattr__(result, name, value)
            else:  # past any property of that name
                vars(result)[name] = value
        return result

    return Opened([*children, *found.values()], build, lambda: [*keys(), *map(GetAttrKey, names)])
