"""Operations on a whole cache, which is any pytree of layers."""

from typing import Any

import jax
import numpy as np

from jaxcache.kv.full import FullLayer


class CacheError(ValueError):
    """A cache was asked to hold more than it can."""


def check(cache: Any) -> None:
    """Raises `CacheError` if a token did not fit. Under jit, that only gives its row NaN."""
    nodes = jax.tree.leaves_with_path(cache, is_leaf=lambda node: isinstance(node, FullLayer))
    for path, layer in nodes:
        if isinstance(layer, FullLayer) and (rows := np.flatnonzero(layer.overflowed).tolist()):
            raise CacheError(
                f"rows {rows} of cache{jax.tree_util.keystr(path)} ran past its "
                f"{layer.capacity} slots: make it with a larger max_length"
            )
