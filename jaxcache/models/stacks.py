"""What every language model here does around its blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcache.models.layers import Embedding


def through(
    blocks: Sequence[Any],
    x: jax.Array,
    cache: Any,
    run: Callable[[Any, jax.Array, Any], tuple[jax.Array, Any]],
) -> tuple[jax.Array, Any]:
    """`x, layer = run(block, x, layer)` for each block, with its layer of `cache` or None."""
    written = []
    for block, layer in zip(blocks, cache or [None] * len(blocks), strict=True):
        x, layer = run(block, x, layer)
        written.append(layer)
    return x, cache and type(cache)(written)


def own_head(c: Any) -> Embedding | None:
    """The table that gives the logits, for a config that does not tie it to the embeddings."""
    return None if c.tied_embeddings else Embedding(c.vocab_size, c.width, dtype=c.dtype)
