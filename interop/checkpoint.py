"""Reading a checkpoint, in one file or in shards, without reading its arrays."""

import glob
from pathlib import Path, PurePath

from interop.safetensors_file import read_safetensors
from interop.source import Source, SourceName
from jaxcache import Stored

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def read_checkpoint(
    path_or_repo: SourceName | Source, *, revision: str | None = None
) -> dict[str, Stored]:
    """The arrays of a safetensors checkpoint by name. Only headers are read.

    Args:
        path_or_repo: A file, an index of shards, a folder that holds either, or a hub name.
        revision: A branch, tag or commit of a hub repository.
    """
    if not isinstance(path_or_repo, Source) and (path := Path(path_or_repo).expanduser()).is_file():
        if path.suffix == ".json":
            return _read_shards(Source(path.parent), path.name)
        return read_safetensors(path)
    source = Source.of(path_or_repo, revision)
    if (source.folder / _INDEX).exists():
        return _read_shards(source, _INDEX)
    source.fetch([_SINGLE])
    if (source.folder / _SINGLE).exists():
        return read_safetensors(source.folder / _SINGLE)
    raise FileNotFoundError(f"{source} has neither {_SINGLE} nor {_INDEX}")


def _read_shards(source: Source, index: str) -> dict[str, Stored]:
    places = source.json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} in {source} has no weight_map from names to files")
    names = sorted(set(places.values()))
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"{index} in {source} names {name!r}, which is outside its folder")
    source.fetch(map(glob.escape, names))
    if missing := [name for name in names if not (source.folder / name).is_file()]:
        raise FileNotFoundError(f"{source} lacks shards that {index} lists: {', '.join(missing)}")
    shards = {name: read_safetensors(source.folder / name) for name in names}
    for key, name in places.items():
        if key not in shards[name]:
            raise ValueError(f"{index} in {source} puts {key!r} in {name}, which does not hold it")
    return {key: shards[name][key] for key, name in places.items()}
