"""One call's arguments as a flat list of arrays, with a key that says when to trace again."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import valid_jaxtype
from jax.sharding import NamedSharding, Sharding

from jaxcache.memory.abstract import StandIn
from jaxcache.memory.stored import Stored, Tier
from jaxcache.memory.tiers import default_sharding, in_tier, sharding_of, tier_of
from jaxcache.memory.transfers import as_jax_reads_it
from jaxcache.memory.values import Packed
from jaxcache.streaming.roles import Role

_CONCRETE = (jax.Array, Stored, np.ndarray, StandIn)
_PLACED = (jax.Array, Stored, jax.ShapeDtypeStruct)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Hashable
    kind: type  # 1, 1.0 and True are equal, and trace differently


class Argument(NamedTuple):
    """One positional or keyword argument, and where its leaves are among the call's."""

    key: int | str
    treedef: Any
    leaves: range


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    tree: Any  # the caller's own objects
    treedef: Any
    leaves: list[Any]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any], static: Role) -> Self:
        def mark(key: int | str, value: Any) -> Any:
            if not static.has(key, len(args)):
                return value
            try:
                hash(value)
            except TypeError:
                raise ValueError(f"static argument {key!r} is not hashable") from None
            return _Static(value, type(value))

        marked = (
            [mark(i, x) for i, x in enumerate(args)],
            {k: mark(k, x) for k, x in kwargs.items()},
        )
        leaves, treedef = jax.tree.flatten(marked)
        return cls(marked, treedef, leaves)

    def rebuild(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, holding `leaves`."""
        return unmark(self.treedef.unflatten(leaves))

    def __iter__(self) -> Iterator[Argument]:
        positional, keyword = self.treedef.children()
        keys = [*range(len(positional.children())), *keyword.node_data()[1]]
        first = 0
        for key, tree in zip(keys, (*positional.children(), *keyword.children()), strict=True):
            yield Argument(key, tree, range(first, first + tree.num_leaves))
            first += tree.num_leaves

    def having(self, role: Role) -> list[Argument]:
        count = len(self.treedef.children()[0].children())
        return [argument for argument in self if role.has(argument.key, count)]

    @property
    def is_traced(self) -> bool:
        return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, self.leaves)))

    @functools.cached_property
    def leaders(self) -> tuple[int, ...]:
        """For each leaf, the first that is the same array."""
        first: dict[int, int] = {}
        return tuple(
            [
                first.setdefault(id(x), i) if isinstance(x, _CONCRETE) else i
                for i, x in enumerate(self.leaves)
            ]
        )

    def unshared(self, positions: Iterable[int]) -> frozenset[int]:
        """Those of `positions` whose array is given only once, and so can be donated."""
        uses = Counter(self.leaders)
        return frozenset(i for i in positions if uses[self.leaders[i]] == 1)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for calls that one executable serves. It is made on every call, so it is lean."""
        return self.treedef, self.leaders, self._described

    @functools.cached_property
    def _described(self) -> tuple[Any, ...]:
        try:
            return tuple(map(_describe, self.leaves))
        except TypeError:
            paths = jax.tree.flatten_with_path(self.tree)[0]
            path, leaf = next((path, x) for path, x in paths if not _is_array(x))
            advice = "mark it as static, or register its type as a pytree"
            raise TypeError(
                f"argument {jax.tree_util.keystr(path[1:])} is a {type(leaf).__name__}, not an "
                f"array: {'use jc.offload, not jc.pack' if isinstance(leaf, Packed) else advice}"
            ) from None

    @functools.cached_property
    def tiers(self) -> list[Tier]:
        """Where each leaf lies. NumPy arrays and numbers go to the device whole, as under jit."""
        return [tier_of(x) if isinstance(x, _PLACED) else "device" for x in self.leaves]

    @functools.cached_property
    def specs(self) -> list[jax.ShapeDtypeStruct]:
        """The leaves, abstractly, each where it lies. Those that JAX may move have no sharding."""
        specs = []
        for leaf, (shape, dtype, weak_type, _) in zip(self.leaves, self._described, strict=True):
            sharding = sharding_of(leaf)
            specs.append(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak_type))
        return specs

    @property
    def replicated(self) -> Sharding:
        """The sharding that puts a whole array on each device that the call will run on."""
        sharding = next((spec.sharding for spec in self.specs if spec.sharding), None)
        if sharding is None:
            mesh = jax.sharding.get_mesh()
            sharding = default_sharding() if mesh.empty else NamedSharding(mesh, jax.P())
        whole = sharding.update(spec=jax.P()) if isinstance(sharding, NamedSharding) else sharding
        return in_tier(whole, "device")


def unmark(tree: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments in a tree that has the `treedef` of an `Arguments`."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, _Static) else value

    args, kwargs = tree
    return tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()}


def as_traced(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """`spec` as the function sees it: on the device. Only a mesh is part of a traced type."""
    on_mesh = isinstance(spec.sharding, NamedSharding)
    return spec.update(sharding=in_tier(spec.sharding, "device") if on_mesh else None)


def _describe(leaf: Any) -> tuple[tuple[int, ...], Any, bool, Sharding | Hashable]:
    if type(leaf) is jax.Ref:
        raise TypeError
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype, leaf.aval.weak_type, leaf.sharding
    if isinstance(leaf, Stored):
        origin = leaf.origin
        return (
            leaf.shape,
            as_jax_reads_it(leaf).dtype,
            origin.weak_type,
            (leaf.tier, origin.sharding or default_sharding()),
        )
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return aval.shape, aval.dtype, aval.weak_type, sharding_of(leaf) or default_sharding()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Stored | jax.ShapeDtypeStruct) or (
        valid_jaxtype(leaf) and type(leaf) is not jax.Ref
    )
