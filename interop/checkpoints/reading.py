"""Finding a checkpoint's files, and reading their headers."""

import glob
from pathlib import Path, PurePath
from typing import NamedTuple

from interop.checkpoints import torch_file
from interop.checkpoints.limits import check_count, check_header
from interop.checkpoints.safetensors_file import read_safetensors
from interop.checkpoints.torch_tensors import Tensors, entries, holds_tensors
from interop.source import INDEX_SUFFIX, WEIGHT_FILES, Source, SourceName
from jaxcache import Stored
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.files import File

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# Where training code puts the weights, beside the optimizer and the settings.
WEIGHT_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state", "module")


class Checkpoint(NamedTuple):
    arrays: dict[str, Stored]
    source: Source  # the folder, where a config may be
    left_out: tuple[str, ...] = ()  # NumPy arrays, and other entries that hold tensors


def read_checkpoint(
    path_or_repo: SourceName | Source, *, revision: str | None = None, entry: str | None = None
) -> dict[str, Stored]:
    """The arrays of a checkpoint by name. Only headers are read, and no code in it is run.

    Tied tensors are one `Stored` under several names.

    Args:
        path_or_repo: A file from safetensors or `torch.save`, an index of shards, a folder that
            holds either, or a hub name.
        revision: A branch, tag or commit of a hub repository.
        entry: The key of a training checkpoint to read, or "" for all. By default, its weights.
    """
    return open_checkpoint(path_or_repo, revision, entry).arrays


@without_collecting()
def open_checkpoint(
    name: SourceName | Source, revision: str | None = None, entry: str | None = None
) -> Checkpoint:
    if not isinstance(name, Source) and (path := Path(name).expanduser()).is_file():
        source = Source(path.parent)
    elif isinstance(name, str) and name.endswith(SUFFIXES) and not Path(name).expanduser().exists():
        raise FileNotFoundError(f"{name} does not exist")
    else:
        path = _find(source := Source.of(name, revision))
    if path.suffix == ".json":
        return Checkpoint(_read_shards(source, path.name, entry), source)
    arrays, left_out = _read_file(File.open(path), entry)
    return Checkpoint(arrays, source, left_out)


def _find(source: Source) -> Path:
    for name in WEIGHT_FILES:
        index = source.folder / (name + INDEX_SUFFIX)
        if index.exists() and not _is_left_over(source, name):
            return index
        source.fetch([name])
        if (source.folder / name).exists():
            return source.folder / name
    # The hub's client makes no folder until it has a file to put there.
    files = sorted(path.name for path in source.folder.glob("*"))
    found = [name for name in files if name.endswith(INDEX_SUFFIX)]
    found = found or [name for name in files if name.endswith(SUFFIXES) and name[0] != "."]
    if len(found) == 1 and "-of-" not in found[0]:
        return source.folder / found[0]
    others = f": give the path of one of {', '.join(found[:8])}" if found else ""
    raise FileNotFoundError(
        f"{source} has neither {WEIGHT_FILES[0]} nor another standard checkpoint or index{others}"
    )


def _is_left_over(source: Source, name: str) -> bool:
    """Whether the index for `name` is stale. `save_pretrained` removes no index or single file."""
    single, index = source.folder / name, source.folder / (name + INDEX_SUFFIX)
    if source.repository is not None or not single.exists():
        return False
    return not all(
        (source.folder / shard).exists() for shard in _places(source, index.name).values()
    )


def _places(source: Source, index: str) -> dict[str, str]:
    check_header((source.folder / index).stat().st_size, source.folder / index)
    places = source.json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} in {source} has no weight_map from names to files")
    check_count(len(places), source.folder / index)
    return places


def _read_shards(source: Source, index: str, entry: str | None) -> dict[str, Stored]:
    listing = File.open(source.folder / index)
    places = _places(source, index)
    names = sorted(set(places.values()))
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"{index} in {source} names {name!r}, which is outside its folder")
    source.fetch(map(glob.escape, names))
    if missing := [name for name in names if not (source.folder / name).is_file()]:
        raise FileNotFoundError(f"{source} lacks shards that {index} lists: {', '.join(missing)}")
    files = {name: File.open(source.folder / name) for name in names}
    shards = {name: _read_file(file, entry)[0] for name, file in files.items()}
    for file in listing, *files.values():  # or they may be shards of two checkpoints
        file.check_name()
    for key, name in places.items():
        if key not in shards[name]:
            raise ValueError(f"{index} in {source} puts {key!r} in {name}, which does not hold it")
    arrays = {key: shards[name][key] for key, name in places.items()}
    listed = set(map(id, arrays.values()))  # An index leaves out the second names of tied arrays.
    for shard in shards.values():
        arrays |= {key: x for key, x in shard.items() if id(x) in listed and key not in arrays}
    return arrays


def _read_file(file: File, entry: str | None) -> tuple[dict[str, Stored], tuple[str, ...]]:
    try:
        return _read_header(file, entry)
    finally:  # The parsers open it again, by its name.
        file.check_name()


def _read_header(file: File, entry: str | None) -> tuple[dict[str, Stored], tuple[str, ...]]:
    """A file's first bytes say what it is, whatever its name."""
    path, start = file.name, file.read(0, min(file.size, 32))
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a git-LFS pointer, not the weights: run `git lfs pull`")
    if len(start) < 9:
        raise ValueError(f"{path} is truncated: it has {len(start)} bytes")
    if start.startswith(torch_file.ZIP_MAGIC) or torch_file.is_legacy(start):
        try:
            return _read_torch(file, entry)
        except ValueError as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
    if entry:
        raise ValueError(f"{path} has no entry {entry!r}: only files from torch.save have entries")
    arrays, metadata = read_safetensors(file)
    ties = {name: kept for name, kept in metadata.items() if kept in arrays and name != "format"}
    return arrays | {name: arrays[kept] for name, kept in ties.items() if name not in arrays}, ()


def _read_torch(file: File, entry: str | None) -> tuple[dict[str, Stored], tuple[str, ...]]:
    value, extents = torch_file.read_torch_file(file)
    top, tensors = entries(value), Tensors(file, extents)
    if entry is None:
        found = [key for key in WEIGHT_ENTRIES if entries(top.get(key)) and holds_tensors(top[key])]
        if len(found) > 1:
            raise ValueError(f"both {found[0]!r} and {found[1]!r} hold tensors: give the entry")
        entry = found[0] if found else ""
    if entry and entry not in top:
        raise ValueError(f"it has no entry {entry!r}, only {', '.join(map(repr, list(top)[:12]))}")
    if not (arrays := tensors.under(top[entry] if entry else value)):
        raise ValueError(f"{repr(entry) if entry else 'it'} holds no tensors")
    others = list(top)[:64] if entry else []
    left_out = (key for key in others if key != entry and holds_tensors(top[key]))
    return arrays, (*left_out, *(f"{name} (NumPy's)" for name in tensors.numpy_arrays[:64]))
