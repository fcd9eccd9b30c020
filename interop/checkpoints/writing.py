"""Writing arrays as a checkpoint that transformers loads, or as an Orbax one."""

import dataclasses
import filecmp
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

import jaxcache as jc
from interop.arrays import as_stored, float_dtype
from interop.checkpoints.companions import copy_companions
from interop.checkpoints.limits import check_count
from interop.checkpoints.reading import SUFFIXES
from interop.checkpoints.safetensors_file import write_safetensors
from interop.source import INDEX_SUFFIX, Source, SourceName
from interop.ties import is_head, known_ties
from jaxcache.memory.progress import bytes_bar
from jaxcache.memory.sizes import Size, parse_size
from jaxcache.memory.staging import exchange, recover, staging_folder
from jaxcache.memory.stored import Origin, Stored

_SINGLE = "model.safetensors"
_INDEX = _SINGLE + INDEX_SUFFIX
_OWN_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


def write_checkpoint(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Any],
    like: SourceName | Source | Any = None,
    *,
    dtype: Any = None,
    max_shard_size: Size = "5GB",
    overwrite: bool = False,
    progress: bool = False,
) -> None:
    """Writes named arrays as a safetensors checkpoint, a few megabytes at a time.

    The checkpoint appears whole or not at all.

    Args:
        path: A folder, as transformers writes one, or a single file whose name ends in
            `.safetensors`. Other files in the folder are left alone.
        arrays: By name, in any framework and tier. A tied array is written once.
        like: A model's folder or hub name, whose config and tokenizer are copied, or a
            transformers model, whose config is. The config's dtype becomes that of the arrays.
        dtype: Casts the floating-point arrays. A value that does not fit raises.
        overwrite: Whether to replace a checkpoint that is there.
    """
    target, limit = Path(path).expanduser().resolve(), parse_size(max_shard_size)
    prepared = _prepared(arrays, dtype)
    if os.fspath(path).endswith(".safetensors"):
        if like is not None:
            raise ValueError(f"{path} is one file, with no room for a config: give a folder")
        target = (given := Path(path).expanduser()).parent.resolve() / given.name  # not its link's
        _check_free([target], overwrite)
        distinct, ties = _distinct(prepared, {})
        with staging_folder(target) as staged, _bar(distinct, progress) as bar:
            write_safetensors(staged / _SINGLE, distinct, ties, bar.update)
            (staged / _SINGLE).replace(target)
        return

    if target.is_file() or target.suffix in SUFFIXES:
        raise NotADirectoryError(f"{path} names a file: give a folder, or a .safetensors name")
    recover(target / _SINGLE)
    exists = target.exists()
    old = [file for file in target.iterdir() if _OWN_FILES.fullmatch(file.name)] if exists else []
    _check_free(old, overwrite)
    with staging_folder(target / _SINGLE if exists else target) as staged:
        config = {} if like is None else copy_companions(like, staged, prepared)
        distinct, ties = _distinct(prepared, config)
        _check_free([target / x.name for x in staged.iterdir() if _differs(x, target)], overwrite)
        with _bar(distinct, progress) as bar:
            last = _write_shards(staged, distinct, ties, limit, bar.update)
        if exists:
            _move_in(staged, target, old, last)
        else:
            staged.rename(target)


def write_orbax(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Any],
    *,
    dtype: Any = None,
    overwrite: bool = False,
    progress: bool = False,
) -> None:
    """As `write_checkpoint`, for an Orbax checkpoint of one flat dict."""
    target = Path(path).expanduser().resolve()
    if target.suffix in SUFFIXES:
        raise NotADirectoryError(f"{path} names a file, and an Orbax checkpoint is a folder")
    if (target / "_CHECKPOINT_METADATA").exists():
        _check_free([target], overwrite)
    prepared = _prepared(arrays, dtype)
    if empty := [name for name, array in prepared.items() if not array.size]:
        raise ValueError(f"{empty[0]!r} is empty, and Orbax cannot hold that: write safetensors")
    exact = Origin(is_wide=True)  # or 64-bit arrays would narrow on their way through JAX
    tree = {name: dataclasses.replace(array, origin=exact) for name, array in prepared.items()}
    with _bar(prepared, progress) as bar:
        jc.save(target, tree, overwrite=True, on_saved=bar.update)


def _prepared(arrays: Mapping[str, Any], dtype: Any) -> dict[str, Stored]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"a {type(arrays).__name__} is no dict of arrays: see interop.state_dict")
    check_count(len(arrays), "the checkpoint")
    stored = as_stored(arrays)
    if dtype is None:
        return stored
    dtype = float_dtype(dtype)
    return {
        k: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        for k, x in stored.items()
    }


def _bar(arrays: dict[str, Stored], shown: bool) -> Any:
    return bytes_bar("Writing", sum(array.nbytes for array in arrays.values()), shown)


def _distinct(
    arrays: dict[str, Stored], config: dict[str, Any]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The arrays to write, and for each tied name that is left out, the one that is kept."""
    if config:  # transformers does not read the metadata, and restores only the ties it knows.
        pairs = known_ties(arrays, config).items()
        ties = {a: b for a, b in pairs if a in arrays and arrays[a].key == arrays[b].key}
    else:
        first: dict[Any, str] = {}
        kept = {a: first.setdefault(arrays[a].key, a) for a in sorted(arrays, key=is_head)}
        # The metadata has another use for the key "format".
        ties = {a: b for a, b in kept.items() if a not in (b, "format") and arrays[a].size}
    return {name: array for name, array in arrays.items() if name not in ties}, ties


def _check_free(paths: list[Path], overwrite: bool) -> None:
    for path in paths:
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(f"{path} already exists: overwrite it, or give another target")


def _differs(file: Path, folder: Path) -> bool:
    return (folder / file.name).exists() and not filecmp.cmp(file, folder / file.name, False)


def _write_shards(
    folder: Path,
    arrays: dict[str, Stored],
    ties: dict[str, str],
    limit: int,
    on_written: Callable[[int], object],
) -> str:
    """Returns the name of the file that a reader opens first."""
    shards: list[dict[str, Stored]] = [{}]
    room = limit
    for name, array in arrays.items():
        if array.nbytes > room and shards[-1]:
            shards.append({})
            room = limit
        shards[-1][name] = array
        room -= array.nbytes
    places: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        file = f"model-{i:05}-of-{len(shards):05}.safetensors" if shards[1:] else _SINGLE
        own_ties = {name: kept for name, kept in ties.items() if kept in shard}
        write_safetensors(folder / file, shard, own_ties, on_written)
        places |= dict.fromkeys(shard, file)
    if len(shards) == 1:
        return _SINGLE
    metadata = {"total_size": sum(array.nbytes for array in arrays.values())}
    (folder / _INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": places}, indent=2))
    return _INDEX


def _move_in(staged: Path, target: Path, old: list[Path], last: str) -> None:
    """The file that readers open goes first and comes last, so no mixture can ever be read."""
    new = {x: target / x.name for x in sorted(staged.iterdir(), key=lambda x: x.name == last)}
    gone = {*old, *(file for file in new.values() if file.is_file())}
    if len(new) == 1 and gone == {target / last}:  # One rename, with no moment between the two.
        gone = set()
    order = sorted(gone, key=lambda file: file.name not in (_SINGLE, _INDEX))
    exchange(staged, order, list(new.items()))
