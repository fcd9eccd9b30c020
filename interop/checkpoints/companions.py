"""The config and tokenizer that go with a checkpoint."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from interop.source import Source
from interop.ties import is_head, known_ties
from jaxcache import Stored
from jaxcache.memory.views import are_equal

_PATTERNS = (
    *("*config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "normalizer.json", "chat_template.*", "*.model", "*.tiktoken"),
)


def copy_companions(like: Any, folder: Path, arrays: dict[str, Stored]) -> dict[str, Any]:
    """Returns the config, which is changed where it would be untrue of `arrays`."""
    if hasattr(like, "config"):
        config = json.loads(like.config.to_json_string())
    elif isinstance(like, str | os.PathLike | Source):
        is_file = not isinstance(like, Source) and os.path.isfile(like)
        source = Source(Path(like).parent) if is_file else Source.of(like)  # type: ignore[arg-type]
        source.fetch(_PATTERNS)
        for file in {file for pattern in _PATTERNS for file in source.folder.glob(pattern)}:
            if file.suffix == ".json":  # transformers cannot read past a byte-order mark
                (folder / file.name).write_bytes(file.read_bytes().removeprefix(b"\xef\xbb\xbf"))
            elif file.is_file():
                shutil.copyfile(file, folder / file.name)
        config = source.json("config.json", required=False)
    else:
        raise TypeError(f"like is a {type(like).__name__}, which has no config: leave it out")
    changes = _changes(config, arrays)
    if changes or hasattr(like, "config"):
        (folder / "config.json").write_text(json.dumps(config | changes, indent=2) + "\n")
    return config | changes


def _changes(config: dict[str, Any], arrays: dict[str, Stored]) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    for array in arrays.values():
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 1:
            sizes[array.dtype.name] += array.size
    # from_pretrained would otherwise round the weights to the dtype of the model they came from.
    dtypes = {key: name for name, _ in sizes.most_common(1) for key in ("dtype", "torch_dtype")}
    changes: dict[str, Any] = {k: name for k, name in dtypes.items() if config.get(k, name) != name}
    for name, other in known_ties(arrays, config).items():
        if is_head(name) and name in arrays and not are_equal(arrays[name], arrays[other]):
            changes["tie_word_embeddings"] = False
    return changes
