"""The arrays of a Flax model, each with the layer that it is in.

NNX's own traversals hide the layers' types, or take ten times as long as this one.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata

from jaxcache import Model, Stored

_ARRAYS = (jax.ShapeDtypeStruct, jax.Array, np.ndarray, Stored)
_HOLDERS = (nnx.Variable, AxisMetadata, *_ARRAYS)
_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_NOT_WEIGHT_COLLECTIONS = ("cache", "intermediates", "perturbations")


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """A place for one array. A shared variable has a slot for each path to it."""

    layer: str  # a dotted path, without linen's collection
    key: str
    holder: Any  # an NNX variable, a linen box, or the array itself
    value: Any
    module: Any  # what it is directly in
    is_weight: bool  # as a random key or a cache is not, which no checkpoint holds
    identity: int = 0  # the same for the slots of one variable

    @property
    def name(self) -> str:
        return join(self.layer, self.key)

    @property
    def is_constant(self) -> bool:
        """Whether it is a plain attribute of an NNX module, which has computed it."""
        return self.holder is self.value and isinstance(self.module, nnx.Pytree)


def join(layer: str, key: str) -> str:
    return f"{layer}.{key}" if layer and key else layer or key


def slots_of(model: Any) -> tuple[list[Slot], dict[str, Any]]:
    """The slots of `model`, and its NNX modules by path."""
    if isinstance(model, jax.tree_util.Partial | type) or _is_linen_module(model):
        raise TypeError(f"{model!r:.60} holds no weights: give an NNX model or linen's variables")
    slots: list[Slot] = []

    def note(layer: str, key: str, holder: Any, module: Any, collection: str) -> Any:
        if (value := _value_of(holder)) is not None:
            if "." in key:  # as in a flat dict with torch's names
                layer, _, key = join(layer, key).rpartition(".")
            is_weight = (
                _may_be_weight(holder.__class__) and collection not in _NOT_WEIGHT_COLLECTIONS
            )
            slots.append(slot := Slot(layer, key, holder, value, module, is_weight))
            slot.identity = id(holder if _is_variable(holder.__class__) else slot)
        return holder

    walk = _Walk(note, builds=False)
    walk.root(model)
    if not slots:
        raise TypeError(f"the {type(model).__name__} holds no arrays: is it a Flax model?")
    return slots, walk.modules


def matching_globs(slots: list[Slot], globs: Collection[str]) -> list[Slot]:
    """The slots that `keep` names, by their own paths or their layers'."""
    found = []
    for glob in [globs] if isinstance(globs, str) else globs:
        patterns = glob, f"{glob}.*"
        if not (own := [x for x in slots if any(fnmatchcase(x.name, p) for p in patterns)]):
            raise ValueError(f"{glob!r} in keep matches none of the model's arrays")
        found += own
    return found


def with_holders(model: Any, holders: list[Any]) -> Any:
    """A copy of `model`, with one of `holders` for each of its slots."""
    remaining = iter(holders)

    def replace(layer: str, key: str, holder: Any, module: Any, collection: str) -> Any:
        if _value_of(holder) is not None:
            return next(remaining)
        return holder.copy() if isinstance(holder, nnx.Variable) else holder

    return _Walk(replace, builds=True).root(model)


def holding(holder: Any, value: Any) -> Any:
    """A new holder like `holder`."""
    if _is_variable(holder.__class__):
        metadata = holder.get_metadata()
        return type(holder).from_metadata(
            jax.new_ref(value) if metadata["ref"] else value, metadata
        )
    return holder.replace_boxed(value) if isinstance(holder, AxisMetadata) else value


@functools.lru_cache(256)
def _is_variable(kind: Any) -> bool:
    """`isinstance` takes a microsecond for these."""
    return issubclass(kind, nnx.Variable)


@functools.lru_cache(256)
def _may_be_weight(kind: Any) -> bool:
    return not issubclass(kind, _NOT_WEIGHTS)


def _value_of(holder: Any) -> Any:
    if _is_variable(holder.__class__):
        holder = holder.get_raw_value()
        if isinstance(holder, _ARRAYS):
            return holder
        return holder[...] if isinstance(holder, jax.Ref) else None
    if isinstance(holder, AxisMetadata):
        holder = jax.tree.leaves(holder)[0]
    return holder if isinstance(holder, _ARRAYS) else None


def _is_linen_module(model: Any) -> bool:
    return hasattr(type(model), "init_with_output")


class _Walk:
    def __init__(self, visit: Callable[[str, str, Any, Any, str], Any], *, builds: bool) -> None:
        self._visit, self._builds = visit, builds
        self.modules: dict[str, Any] = {}
        self._copies: dict[int, Any] = {}
        self._ancestors: set[int] = set()
        self._kinds: dict[type, str] = {}

    def root(self, model: Any) -> Any:
        if isinstance(model, Model):
            return dataclasses.replace(model, params=self.root(model.params))
        if isinstance(model, Mapping) and isinstance(model.get("params"), Mapping):
            return type(model)({name: self._tree(tree, "", name) for name, tree in model.items()})  # type: ignore[call-arg]
        return self._node(model, "", "", None, "")

    def _node(self, node: Any, layer: str, key: str, parent: Any, collection: str) -> Any:
        kind = self._kinds.get(type(node)) or self._classify(node)
        if kind == "holder":
            return self._visit(layer, key, node, parent, collection)
        if kind == "module":
            return self._module(node, join(layer, key), collection)
        return self._tree(node, join(layer, key), collection) if kind == "tree" else node

    def _classify(self, node: Any) -> str:
        if isinstance(node, _HOLDERS):
            kind = "holder"
        elif isinstance(node, nnx.Pytree):
            kind = "module"
        else:
            kind = "other" if node is None or jax.tree_util.all_leaves([node]) else "tree"
        return self._kinds.setdefault(type(node), kind)

    def _module(self, module: Any, path: str, collection: str) -> Any:
        if id(module) not in self._copies:
            self._copies[id(module)] = object.__new__(type(module)) if self._builds else module
        copy, kinds = self._copies[id(module)], self._kinds
        if id(module) not in self._ancestors:
            self.modules[path] = module
            self._ancestors.add(id(module))
            children = {
                key: self._node(child, path, key, module, collection)
                for key, child in vars(module).items()
                if kinds.get(type(child)) != "other" and not key.startswith("_pytree__")
            }
            self._ancestors.remove(id(module))
            if self._builds:
                vars(copy).update(vars(module), **children)
        return copy

    def _tree(self, tree: Any, path: str, collection: str) -> Any:
        if type(tree) is dict:  # in its own order, which JAX would sort
            return {k: self._node(x, path, str(k), tree, collection) for k, x in tree.items()}
        treedef: Any
        pairs, treedef = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
        names = [jax.tree_util.keystr(keys, simple=True) for keys, _ in pairs]
        children = [
            self._node(child, path, name, tree, collection)
            for name, (_, child) in zip(names, pairs, strict=True)
        ]
        is_same = all(new is old for new, (_, old) in zip(children, pairs, strict=True))
        return tree if is_same else treedef.unflatten(children)
