"""The way between a user's tree of parameters and the flat dict that a deployed model holds."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache.memory.stored import Stored


class Fusion(NamedTuple):
    """Parameters that lie side by side in one array."""

    names: tuple[str, ...]
    axis: int
    widths: tuple[int, ...]

    @property
    def name(self) -> str:
        return "+".join(self.names)


@dataclasses.dataclass(frozen=True)
class Parameters:
    treedef: Any = None
    names: tuple[str | None, ...] = ()  # of each leaf. Tied leaves have one name.
    others: tuple[Any, ...] = ()  # the leaves that are not arrays, as Equinox models have
    fusions: tuple[Fusion, ...] = ()

    @classmethod
    def of(cls, tree: Any) -> "Parameters":
        leaves, treedef = jax.tree.flatten_with_path(tree)
        names: list[str | None] = []
        known: dict[Any, str] = {}
        taken: set[str] = set()
        for number, (path, leaf) in enumerate(leaves):
            if not is_array(leaf):
                if hasattr(leaf, "__dlpack__"):
                    raise TypeError(f"params{jax.tree_util.keystr(path)} is not JAX's: see to_jax")
                names.append(None)
                continue
            identity = (number,) if isinstance(leaf, jax.ShapeDtypeStruct) else id(leaf)
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            names.append(known.setdefault(identity, f"{name}#{number}" if name in taken else name))
            taken.add(name)
        return cls(treedef, tuple(names), tuple(x for _, x in leaves if not is_array(x)))

    def flat(self, tree: Any) -> dict[str, Any]:
        pairs = zip(self.names, self.treedef.flatten_up_to(tree), strict=True)
        return {name: leaf for name, leaf in pairs if name is not None}

    def with_parts(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """`params`, and the parts of the fused ones. Under jit, a part that is unused is free."""
        params = dict(params)
        for fusion in self.fusions:
            cuts = list(itertools.accumulate(fusion.widths[:-1]))
            parts = jnp.split(params[fusion.name], cuts, fusion.axis)
            params.update(zip(fusion.names, parts, strict=True))
        return params

    def tree(self, params: Mapping[str, Any]) -> Any:
        others = iter(self.others)
        return self.treedef.unflatten(
            [next(others) if x is None else params[x] for x in self.names]
        )


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | Stored | jax.ShapeDtypeStruct)


def spec_of(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)
