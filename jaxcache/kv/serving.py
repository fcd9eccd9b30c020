"""A few rows of a cache as a cache of their own, for a step that serves only those.

The caller owns the page tables. A paged layer lends its whole pool, and other layers copy rows.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxcache.kv.cache import is_layer
from jaxcache.kv.layer import DROP
from jaxcache.kv.paged import PagedLayer
from jaxcache.kv.steps import Step


def lend(cache: Any, step: Step, tables: jax.Array) -> Any:
    """The rows `step.state_slots`. Those that start at position 0 are emptied."""

    def rows_of(layer: Any) -> Any:
        if not is_layer(layer) or layer.lengths.ndim > 1:
            raise TypeError("to serve requests in turn, a cache must be all kv layers, unstacked")
        if isinstance(layer, PagedLayer):
            zeros = jnp.zeros_like(step.starts)
            return layer.replace(
                table=tables, lengths=step.starts, faults=zeros, shared_lengths=zeros
            )
        return layer.taken(jnp.maximum(step.state_slots, 0)).emptied(step.starts == 0)

    return jax.tree.map(rows_of, cache, is_leaf=is_layer)


def take_back(cache: Any, lent: Any, step: Step) -> Any:
    """`cache`, with what the step made of the rows that it was lent."""

    def put(whole: jax.Array, rows: jax.Array) -> jax.Array:
        return whole.at[step.state_slots].set(rows, **DROP)

    def merge(layer: Any, rows: Any) -> Any:
        if isinstance(layer, PagedLayer):
            faults = layer.faults.at[step.state_slots].max(rows.faults, **DROP)
            return layer.replace(keys=rows.keys, values=rows.values, faults=faults)
        return jax.tree.map(put, layer, rows)

    return jax.tree.map(merge, cache, lent, is_leaf=is_layer)
