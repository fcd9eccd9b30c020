"""Saving and restoring state in any tier, as an ordinary Orbax checkpoint."""

import os
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxcache.memory.spill import Directory


def save(path: str | os.PathLike[str], state: Any, *, overwrite: bool = False) -> None:
    """Writes `state`, a pytree, to a new folder, which appears whole or not at all.

    An NNX module or optimizer is saved as its `nnx.state`. Arrays on disk pass through host memory
    a few at a time, and none through the device.
    """
    from jaxcache.memory import orbax_arrays as orbax  # Orbax is slow to import

    with orbax.checkpointer() as checkpointer:
        checkpointer.save(
            os.path.abspath(path), args=orbax.saving(_as_states(state)), force=overwrite
        )


def restore(path: str | os.PathLike[str], like: Any, *, directory: Directory = None) -> Any:
    """The state in an Orbax checkpoint, with each array in the tier and sharding of its `like`.

    `like` is the state as it was first made or placed, or the same of `ShapeDtypeStruct`s.
    """
    from jaxcache.memory import orbax_arrays as orbax

    with orbax.checkpointer() as checkpointer:
        state = checkpointer.restore(
            os.path.abspath(path), args=orbax.restoring(_as_states(like), directory)
        )
    return _map_modules(
        lambda nnx, old, new: nnx.merge(nnx.graphdef(old, graph=True), new), like, state
    )


def _as_states(tree: Any) -> Any:
    return _map_modules(lambda nnx, module, _: nnx.state(module, graph=True), tree, tree)


def _map_modules(fn: Callable[[Any, Any, Any], Any], tree: Any, other: Any) -> Any:
    """`other`, with `fn(nnx, module, its part of other)` wherever `tree` has an NNX module."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return other

    def is_module(node: Any) -> bool:
        return isinstance(node, nnx.Pytree)

    return jax.tree.map(
        lambda a, b: fn(nnx, a, b) if is_module(a) else b, tree, other, is_leaf=is_module
    )
