"""The ties that transformers leaves out of a checkpoint, and restores from the model's code."""

import re
from collections.abc import Collection
from typing import Any

_HEAD = re.compile(r"(^|\.)(lm_head(\.decoder)?|predictions\.decoder|proj_out|embed_out)\.weight$")
_HEADS = ("lm_head.weight", "proj_out.weight", "embed_out.weight", "vocab_projector.weight")
_EMBEDDINGS = re.compile(
    r"(?P<model>.*\.|)(?P<layer>shared|embed_tokens|wte|word_embeddings|embed_in|embeddings)\.weight"
)


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def omitted_ties(names: Collection[str], config: dict[str, Any]) -> dict[str, str]:
    """For each name that the checkpoint may have left out, the one that it is tied to."""
    if "model_type" not in config:
        return {}
    ties, matches = {}, [match for name in names if (match := _EMBEDDINGS.fullmatch(name))]
    for match in (match for match in matches if match["layer"] == "shared"):
        for stack in "encoder", "decoder":
            ties[f"{match['model']}{stack}.embed_tokens.weight"] = match[0]
    embeddings = [match[0] for match in matches if match[0] not in ties]
    if config.get("tie_word_embeddings", True) and len(embeddings) == 1:
        ties |= dict.fromkeys(_HEADS, embeddings[0])
        # BERT and its kin: a decoder beside the bias that it shares.
        for head in ("cls.predictions", "lm_head"):
            if f"{head}.bias" in names:
                ties[f"{head}.decoder.weight"] = embeddings[0]
                ties[f"{head}.decoder.bias"] = f"{head}.bias"
    return {name: kept for name, kept in ties.items() if name not in names}
