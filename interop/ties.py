"""The ties that transformers leaves out of a checkpoint, and restores from the model's code."""

import re
from collections.abc import Collection
from typing import Any

_HEADS = (
    *("lm_head", "proj_out", "embed_out", "vocab_projector", "generator_lm_head"),
    *("lm_head.decoder", "predictions.decoder", "cls.predictions.decoder"),
)
_EMBEDDINGS = re.compile(
    r"(?P<model>.*\.|)(?P<layer>shared|embed_tokens|wte|word_embeddings|embed_in|embeddings)\.weight"
)


def is_head(name: str) -> bool:
    return name.removesuffix(".weight") in _HEADS


def known_ties(names: Collection[str], config: dict[str, Any]) -> dict[str, str]:
    """For each name that transformers would fill in, the one of `names` that it would copy."""
    if "model_type" not in config:
        return {}
    ties, matches = {}, [match for name in names if (match := _EMBEDDINGS.fullmatch(name))]
    for match in (match for match in matches if match["layer"] == "shared"):
        for stack in "encoder", "decoder":
            ties[f"{match['model']}{stack}.embed_tokens.weight"] = match[0]
    embeddings = [match[0] for match in matches if match[0] not in ties]
    if config.get("tie_word_embeddings", True) and len(embeddings) == 1:
        for head in _HEADS:
            ties[f"{head}.weight"] = embeddings[0]
            # BERT and its kin keep the decoder's bias beside it.
            if head.endswith(".decoder") and (bias := head.replace(".decoder", ".bias")) in names:
                ties[f"{head}.bias"] = bias
    return ties
