"""Loading a transformers checkpoint as a `jc.Model`."""

import dataclasses
from typing import Any

import jax

from interop.checkpoints.reading import read_checkpoint
from interop.configs import checkpoint
from interop.source import Source, SourceName
from jaxcache.generation.model import Model, check_is_read
from jaxcache.memory.views import are_equal
from jaxcache.transforms import Factory, deploy


def load_model(
    path_or_repo: SourceName | Source, dtype: Any = None, *, revision: str | None = None
) -> Model:
    """A `jc.Model` from a folder or the Hugging Face Hub. Its weights stay on disk.

    A causal language model with no built-in port is deployed from transformers' own code.
    `params` maps each of transformers' names to a `jc.Stored`, with tied weights once.

    Args:
        dtype: What the model computes in; weights are cast as they are read. By default, the
            config's, else a built-in model's checkpoint's, else float32.
        revision: A branch, tag or commit of a hub repository.
    """
    source = Source.of(path_or_repo, revision)
    config = source.json("config.json")
    if (family := _family(config)) is None:
        return deploy(factory=_factory(source, config, dtype))
    # What is not supported is refused before any weights are downloaded.
    architecture = family.config(config, checkpoint.dtype_for(source, config, dtype))
    embedding, head = family.embedding, family.head
    arrays = read_checkpoint(source)
    # Older checkpoints hold RoPE's frequencies, which follow from the config.
    arrays = {name: x for name, x in arrays.items() if not name.endswith("rotary_emb.inv_freq")}
    if architecture.tied_embeddings and head in arrays:
        if are_equal(arrays[head], arrays.setdefault(embedding, arrays[head])):
            del arrays[head]
        else:  # transformers, too, believes the weights over the config
            config = config | {"tie_word_embeddings": False}
    stored = arrays[embedding].dtype if embedding in arrays else "float32"
    model = _build(source, config, checkpoint.dtype_for(source, config, dtype, stored))
    return dataclasses.replace(model, params=checkpoint.fitted(source, arrays, model.params))


def abstract_model(path_or_repo: SourceName | Source, dtype: Any = None) -> Model:
    """As `load_model`, from the config alone: `params` holds `ShapeDtypeStruct`s."""
    source = Source.of(path_or_repo)
    config = source.json("config.json")
    if _family(config) is None:
        return deploy(_factory(source, config, dtype).build(), check=False)
    return _build(source, config, checkpoint.dtype_for(source, config, dtype))


def _family(config: dict[str, Any]) -> Any:
    from interop.configs.families import FAMILIES

    return FAMILIES.get(kind) if isinstance(kind := config.get("model_type"), str) else None


def _factory(source: Source, config: dict[str, Any], dtype: Any) -> Factory:
    try:
        from interop.unported import model_factory
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{source} has model_type {config.get('model_type')!r}, which has no built-in port. "
            f"To run transformers' own code, install the `transformers` extra: {error}"
        ) from error
    return model_factory(source, dtype)


def _build(source: Source, config: dict[str, Any], dtype: Any) -> Model:
    architecture = (family := _family(config)).config(config, dtype)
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
        check_is_read(params)
        module = jax.tree.unflatten(treedef, [params[name] for name in specs])
        return module(cache, tokens, positions, last_only=last_only, **inputs)

    return Model(
        dict(specs),
        step,
        architecture.init_cache,
        eos_token_ids=checkpoint.end_tokens(source, config, family.end_token),
        first_step_inputs=family.first_step_inputs,
        max_length=family.max_length(architecture),
    )
