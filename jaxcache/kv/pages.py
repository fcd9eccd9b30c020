"""Handing out pages. A page is free if no table names it, so there is no other state to keep."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcache.kv.layer import DROP


class Unshared(NamedTuple):
    table: jax.Array
    sources: jax.Array  # [batch]: the page to copy for each row, or -1
    targets: jax.Array  # and its copy; -1 too if none was free
    shared_lengths: jax.Array


@functools.partial(jax.jit, static_argnames=("pages", "size"))
def assigned(
    table: jax.Array, lengths: jax.Array, *, pages: int, size: int
) -> tuple[jax.Array, jax.Array]:
    """`table` with pages for `lengths` tokens, and how many pages it is short of."""
    wanted = (table < 0) & (jnp.arange(table.shape[1]) * size < lengths[:, None])
    table = _with_free_pages(table, wanted, pages)
    return table, (wanted & (table < 0)).sum()


@functools.partial(jax.jit, static_argnames=("pages", "size"))
def unshared(table: jax.Array, lengths: jax.Array, *, pages: int, size: int) -> Unshared:
    """`table`, in which only full pages are still shared, since the others will be written to."""
    columns, last = jnp.arange(table.shape[1]), lengths // size
    is_open = columns >= last[:, None]
    # A page stays with a row that has filled it, or else with the first that names it.
    ranks = jnp.arange(table.size).reshape(table.shape) + table.size * is_open
    owners = jnp.full(pages, 2 * table.size).at[table].min(ranks, **DROP)
    moves = (table >= 0) & is_open & (owners[table] != ranks)
    is_started = moves & (columns * size < lengths[:, None])
    new = _with_free_pages(jnp.where(moves, -1, table), is_started, pages)  # these cannot wait
    new = _with_free_pages(new, moves & ~is_started, pages)
    holders = jnp.zeros(pages, jnp.int32).at[new].add(1, **DROP)
    shared = jnp.where((new >= 0) & (holders[new] > 1), columns + 1, 0).max(axis=1)
    sources, targets = (jnp.where(is_started, x, -1).max(axis=1) for x in (table, new))
    return Unshared(new, sources, targets, (shared * size).astype(jnp.int32))


def _with_free_pages(table: jax.Array, wanted: jax.Array, pages: int) -> jax.Array:
    is_used = jnp.zeros(pages, bool).at[table].set(True, **DROP)
    (free,) = jnp.nonzero(~is_used, size=pages, fill_value=-1)
    turns = jnp.cumsum(wanted).reshape(table.shape) - 1
    return jnp.where(wanted, free.at[turns].get(mode="fill", fill_value=-1), table).astype(
        jnp.int32
    )
