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

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NAMES_SHOWN = 8


def load_model(
    path_or_repo: SourceName | Source, dtype: Any = None, *, revision: str | None = None
) -> Model:
    """A causal language model from a folder or the Hugging Face Hub. Its weights stay on disk.

    `params` maps each checkpoint name to a `jc.Stored`, with tied weights once.

    Args:
        dtype: What the model computes in; weights are cast as they are read. By default, the
            config's, else the checkpoint's.
        revision: A branch, tag or commit of a hub repository.
    """
    source = Source.of(path_or_repo, revision)
    config = source.json("config.json")
    _architecture(source, config, dtype or "float32")  # refuse before any weights are downloaded
    arrays = read_checkpoint(source)
    # Older checkpoints hold RoPE's frequencies, which follow from the config.
    arrays = {name: x for name, x in arrays.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.get("tie_word_embeddings") and _HEAD in arrays:
        if are_equal(arrays[_HEAD], arrays.setdefault(_EMBEDDING, arrays[_HEAD])):
            del arrays[_HEAD]
        else:  # transformers, too, believes the weights over the config
            config = config | {"tie_word_embeddings": False}
    stored_dtype = arrays[_EMBEDDING].dtype if _EMBEDDING in arrays else "float32"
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
    if (kind := config.get("model_type")) != "llama":
        raise ValueError(f"{source} has model_type {kind!r}, and only 'llama' is supported")
    if config.get("quantization_config"):
        raise ValueError(f"{source} has a quantization_config: quantized weights are not supported")
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"dtype {name!r} is not one of {', '.join(DTYPES)}")
    from interop.llama_config import llama_config  # flax loads with it

    return llama_config(config, jnp.dtype(name))


def _build(source: Source, config: dict[str, Any], dtype: Any) -> Model:
    from jaxcache.models.llama import Llama

    architecture = _architecture(source, config, dtype)
    leaves, treedef = jax.tree.flatten_with_path(Llama(architecture))
    specs = {_checkpoint_name(path): spec for path, spec in leaves}

    def step(
        params: Any, cache: Any, tokens: Any, positions: Any, *, last_only: bool = False
    ) -> Any:
        if any(isinstance(weight, Stored) for weight in params.values()):
            raise TypeError("the weights are on disk: use jc.stream(model.step), or jc.onload them")
        decoder = jax.tree.unflatten(treedef, [params[name] for name in specs])
        return decoder(cache, tokens, positions, last_only=last_only)

    return Model(dict(specs), step, architecture.init_cache, _end_tokens(source, config))


def _checkpoint_name(path: jax.tree_util.KeyPath) -> str:
    name = jax.tree_util.keystr(
        path[:-1], simple=True, separator="."
    )  # less the variable's own key
    return name if name == _HEAD else f"model.{name}"


def _end_tokens(source: Source, config: dict[str, Any]) -> tuple[int, ...]:
    ids = source.json("generation_config.json", required=False).get("eos_token_id")
    if ids is None:
        ids = config.get("eos_token_id", 2)  # the default of transformers' LlamaConfig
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
