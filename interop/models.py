"""Loading a transformers checkpoint as a `jc.Model`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from interop.checkpoints.reading import read_checkpoint
from interop.source import Source, SourceName
from jaxcache import Model, Stored
from jaxcache.memory.views import are_equal

DTYPES = ("bfloat16", "float16", "float32")

_NAMES_SHOWN = 8


def load_model(
    path_or_repo: SourceName | Source, dtype: Any = None, *, revision: str | None = None
) -> Model:
    """A built-in model from a folder or the Hugging Face Hub. Its weights stay on disk.

    `params` maps each checkpoint name to a `jc.Stored`, with tied weights once.

    Args:
        dtype: What the model computes in; weights are cast as they are read. By default, the
            config's, else the checkpoint's.
        revision: A branch, tag or commit of a hub repository.
    """
    source = Source.of(path_or_repo, revision)
    config = source.json("config.json")
    # What is not supported is refused before any weights are downloaded.
    family, architecture = _architecture(source, config, dtype or "float32")
    embedding, head = family.embedding, family.head
    arrays = read_checkpoint(source)
    # Older checkpoints hold RoPE's frequencies, which follow from the config.
    arrays = {name: x for name, x in arrays.items() if not name.endswith("rotary_emb.inv_freq")}
    if architecture.tied_embeddings and head in arrays:
        if are_equal(arrays[head], arrays.setdefault(embedding, arrays[head])):
            del arrays[head]
        else:  # transformers, too, believes the weights over the config
            config = config | {"tie_word_embeddings": False}
    stored_dtype = arrays[embedding].dtype if embedding in arrays else "float32"
    model = _build(source, config, dtype or _config_dtype(config) or stored_dtype)
    _check_weights(source, arrays, model.params)
    params = {name: arrays[name].astype(spec.dtype) for name, spec in model.params.items()}
    return dataclasses.replace(model, params=params)


def abstract_model(path_or_repo: SourceName | Source, dtype: Any = None) -> Model:
    """As `load_model`, from the config alone: `params` holds `ShapeDtypeStruct`s."""
    source = Source.of(path_or_repo)
    config = source.json("config.json")
    return _build(source, config, dtype or _config_dtype(config) or "float32")


def _config_dtype(config: dict[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def _architecture(source: Source, config: dict[str, Any], dtype: Any) -> Any:
    """Its `Family`, and the settings of that family's module."""
    from interop.configs.families import FAMILIES

    if not isinstance(kind := config.get("model_type"), str) or kind not in FAMILIES:
        raise ValueError(f"{source} has model_type {kind!r}, not one of {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise ValueError(f"{source} has a quantization_config: quantized weights are not supported")
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"dtype {name!r} is not one of {', '.join(DTYPES)}")
    return FAMILIES[kind], FAMILIES[kind].config(config, jnp.dtype(name))


def _build(source: Source, config: dict[str, Any], dtype: Any) -> Model:
    family, architecture = _architecture(source, config, dtype)
    leaves, treedef = jax.tree.flatten_with_path(family.module(architecture))
    # A path ends with its variable's own key.
    specs = {jax.tree_util.keystr(path[:-1], simple=True, separator="."): x for path, x in leaves}

    def step(
        params: Any,
        cache: Any,
        tokens: Any,
        positions: Any,
        *,
        last_only: bool = False,
        **inputs: Any,
    ) -> Any:
        if any(isinstance(weight, Stored) for weight in params.values()):
            raise TypeError("the weights are on disk: use jc.stream(model.step), or jc.onload them")
        module = jax.tree.unflatten(treedef, [params[name] for name in specs])
        return module(cache, tokens, positions, last_only=last_only, **inputs)

    ends = _end_tokens(source, config, family.end_token)
    return Model(dict(specs), step, architecture.init_cache, ends, family.first_step_inputs)


def _end_tokens(source: Source, config: dict[str, Any], default: Any) -> tuple[int, ...]:
    ids = source.json("generation_config.json", required=False).get("eos_token_id")
    if ids is None:
        ids = config.get("eos_token_id", default)
    ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id of {source} is {ids!r}, not token ids")
    return tuple(ids)


def _check_weights(source: Source, arrays: dict[str, Stored], specs: dict[str, Any]) -> None:
    faults = {
        "missing": [name for name in specs if name not in arrays],
        "unused": [name for name in arrays if name not in specs],
        "misshapen": [
            f"{name} is {x.shape}, not {specs[name].shape}"
            for name, x in arrays.items()
            if name in specs and x.shape != specs[name].shape
        ],
        "not floating-point": [
            name for name, x in arrays.items() if not jnp.issubdtype(x.dtype, jnp.floating)
        ],
    }
    listed = []
    for fault, names in faults.items():
        shown = names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN)
        listed += [f"{len(names)} {fault}: {', '.join(shown)}"] if names else []
    if listed:
        raise ValueError(f"the weights of {source} do not match its config; {'; '.join(listed)}")
