"""Saving and restoring state in any tier, as an ordinary Orbax checkpoint."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxcache.memory import staging
from jaxcache.memory.spill import Directory

_STAGED = "checkpoint"


def save(
    path: str | os.PathLike[str],
    state: Any,
    *,
    overwrite: bool = False,
    on_saved: Callable[[int], object] = id,
) -> None:
    """Writes `state`, a pytree, to a new folder, which appears whole or not at all.

    With `overwrite`, a checkpoint that is there stays until the new one is complete.
    An NNX module or optimizer is saved as its `nnx.state`. Arrays on disk pass through host memory
    a few at a time, and none through the device. `on_saved` is given their bytes as they are done.
    """
    from jaxcache.memory import orbax_arrays as orbax  # Orbax is slow to import

    # Every process writes its shards into the one folder, which the first makes and renames.
    target, is_first = Path(path).resolve(), jax.process_index() == 0
    if is_first:
        staging.recover(target)
    orbax.wait_for_all_processes("recovered")
    old = [target] if target.exists() else []
    if old and not _is_replaceable(target):
        raise FileExistsError(f"{path} exists and is no Orbax checkpoint, so it is not replaced")
    if old and not overwrite:
        raise FileExistsError(f"{path} already exists: give overwrite=True to replace it")
    staged = staging.staging_path(target)
    with staging.staging_folder(target) if is_first else staging.naming_a_full_disk(target):
        orbax.write(staged / _STAGED, _as_states(state), on_saved)
        if is_first:
            staging.exchange(staged, old, [(staged / _STAGED, target)])
    orbax.wait_for_all_processes("saved")


def restore(path: str | os.PathLike[str], like: Any, *, directory: Directory = None) -> Any:
    """An Orbax checkpoint, with each array in the tier, sharding and dtype of its `like`.

    `like` is the state as it was first made or placed, or the same of `ShapeDtypeStruct`s.
    """
    from jaxcache.memory import orbax_arrays as orbax

    source = Path(path).resolve()
    if not source.exists() and staging.is_cut_short(staged := staging.staging_path(source)):
        source = staged / _STAGED  # A save was killed between its two renames.
    return _as_modules(like, orbax.read(source, _as_states(like), directory))


def _is_replaceable(path: Path) -> bool:
    return path.is_dir() and ((path / "_CHECKPOINT_METADATA").exists() or not any(path.iterdir()))


def _as_states(tree: Any) -> Any:
    nodes, treedef, modules = _find_modules(tree)
    if modules:  # All at once, so that a variable which two of them share is saved once.
        nnx = sys.modules["flax.nnx"]
        states = nnx.state(modules, graph=True)
        nodes = [states.get(i, nnx.State({})) if i in modules else x for i, x in enumerate(nodes)]
    return treedef.unflatten(nodes)


def _as_modules(like: Any, tree: Any) -> Any:
    _, treedef, modules = _find_modules(like)
    nodes = treedef.flatten_up_to(tree)
    if modules:
        nnx = sys.modules["flax.nnx"]
        states = nnx.State({i: nodes[i] for i in modules})
        modules = nnx.merge(nnx.graphdef(modules, graph=True), states)
    return treedef.unflatten([modules.get(i, node) for i, node in enumerate(nodes)])


def _find_modules(tree: Any) -> tuple[list[Any], Any, dict[int, Any]]:
    kind = getattr(sys.modules.get("flax.nnx"), "Pytree", ())
    nodes, treedef = jax.tree.flatten(tree, lambda node: isinstance(node, kind))
    return nodes, treedef, {i: node for i, node in enumerate(nodes) if isinstance(node, kind)}
