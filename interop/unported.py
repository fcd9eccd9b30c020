"""A transformers causal language model with no built-in port, as a factory for `deploy`."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
import transformers
from transformers import conversion_mapping, core_model_loading

from interop.checkpoints.reading import read_checkpoint
from interop.configs import checkpoint
from interop.functions.function import to_function
from interop.source import Source, SourceName
from jaxcache.memory.views import are_equal
from jaxcache.transforms import DeployError, Factory, Module
from jaxcache.transforms.export import MAX_LENGTH
from jaxcache.transforms.module import whole


def model_factory(
    path_or_repo: SourceName | Source, dtype: Any = None, *, revision: str | None = None
) -> Factory:
    """For `jc.transforms.deploy(factory=...)`. The arguments are those of `load_model`.

    The model is transformers' own, built on the meta device. No code of the repository's is run.
    """
    model = _Unported(Source.of(path_or_repo, revision), dtype)
    return Factory(model.build, model.load)


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes it as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return list(map(_with_floats, value))
    if not isinstance(value, dict):
        return value
    is_float = value.keys() == {"__float__"}
    return float(value["__float__"]) if is_float else {k: _with_floats(x) for k, x in value.items()}


class _Unported:
    def __init__(self, source: Source, dtype: Any) -> None:
        self._source, self._config = source, source.json("config.json")
        kinds = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if not isinstance(kind := self._config.get("model_type"), str) or kind not in kinds:
            raise ValueError(f"{source} has model_type {kind!r}, which is no causal language model")
        self._dtype = checkpoint.dtype_for(source, self._config, dtype)

    @functools.cached_property
    def _model(self) -> Any:
        # A named implementation can be a repository of kernels, whose code would be run.
        settings = {k: x for k, x in self._config.items() if "_implementation" not in k}
        try:
            config = transformers.AutoConfig.for_model(**_with_floats(settings))
        except Exception as error:  # Its validators raise classes of their own.
            raise ValueError(
                f"transformers refuses the config of {self._source}: {error}"
            ) from error
        options = {"attn_implementation": "eager", "dtype": getattr(torch, self._dtype.name)}
        with torch.device("meta"):
            build = transformers.AutoModelForCausalLM.from_config
            return build(config, trust_remote_code=False, **options).eval()

    def build(self) -> Module:
        ids, config = torch.ones((2, 3), dtype=torch.long), self._model.config.get_text_config()
        examples = {"input_ids": ids, "attention_mask": ids, "position_ids": ids.cumsum(1) - 1}
        if "position_ids" not in inspect.signature(self._model.forward).parameters:
            del examples["position_ids"]
        try:
            fn, weights = to_function(self._model, kwargs=examples, dynamic=[0, 1])
        except (ValueError, NotImplementedError) as error:
            name = type(self._model).__name__
            raise DeployError(f"{name} cannot be exported for any length: {error}") from error

        def apply(params: Any, tokens: jax.Array, positions: jax.Array) -> jax.Array:
            given = tokens, (positions >= 0).astype(jnp.int32), jnp.maximum(positions, 0)
            return fn(params, **dict(zip(examples, given, strict=False))).logits

        usual = getattr(config, "eos_token_id", None)
        ends = checkpoint.end_tokens(self._source, self._config, usual)
        length = max(getattr(config, "max_position_embeddings", None) or 0, 0) or MAX_LENGTH
        return Module(whole, weights, {"model": apply}, {}, ends, min(length, MAX_LENGTH))

    def load(self, specs: Mapping[str, Any]) -> dict[str, Any]:
        model, arrays = self._model, dict[str, Any]()
        saved = model.state_dict(keep_vars=True)
        first = {id(x): name for name, x in saved.items() if name in specs}
        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [x for x in rules if isinstance(x, core_model_loading.WeightRenaming)]
        computed = {name for name, _ in model.named_buffers()} - saved.keys()
        known = dict.fromkeys(computed, True) | saved
        # Older checkpoints hold masks and frequencies, which follow from the config.
        ignored = [r"\.(inv_freq|masked_bias)$", *(model._keys_to_ignore_on_load_unexpected or ())]
        for key, array in read_checkpoint(self._source).items():
            rename = core_model_loading.rename_source_key
            name = rename(key, renamings, [], model.base_model_prefix, known)[0]
            name = key if name not in saved and key in saved else name
            if name in saved:
                tied = arrays.setdefault(first[id(saved[name])], array)
                if tied is not array and not are_equal(tied, array):
                    raise ValueError(f"the config of {self._source} ties {key}, which differs")
            elif name not in computed and not any(re.search(x, key) for x in ignored):
                arrays[key] = array
        return checkpoint.fitted(self._source, arrays, specs)
