"""Finding the parts of an array that a scatter or a slice update has changed."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxcache.graph.graph import Node, aval_of, nbytes, splice, variables

# Each block is a transfer of its own, which takes as long as this many bytes of a large one.
_BLOCK_BYTES = 256 << 10
_FEW_BLOCKS = 64


class Patch(NamedTuple):
    """`nodes` cut `blocks`, `[count, ...]`, out of the result, at `corners`, `[count, ndim]`.

    Written over the operand they give the result, whatever was dropped, clamped or added.
    """

    nodes: list[Node]
    blocks: Var
    corners: Var


def as_patch(update: Node) -> Patch | None:
    """None if it would be as quick to write the whole result."""
    (result,) = update.outputs
    shape = aval_of(result).shape
    if update.op == "dynamic_update_slice":
        _, new, *indices = update.inputs
        count, window, find = 1, aval_of(new).shape, _slice_corner
    else:
        _, index, new = update.inputs
        numbers, indices = update.params["dimension_numbers"], [index]
        sizes = (aval_of(new).shape[axis] for axis in numbers.update_window_dims)
        flat = *numbers.inserted_window_dims, *numbers.operand_batching_dims
        window = tuple(1 if axis in flat else next(sizes) for axis in range(len(shape)))
        count = math.prod(aval_of(index).shape[:-1])
        find = functools.partial(_scatter_corners, numbers, len(shape))
    is_small = 0 < 2 * count * math.prod(window) <= math.prod(shape)
    if not is_small or count > max(_FEW_BLOCKS, nbytes(result) // _BLOCK_BYTES):
        return None

    def cut_out(result: jax.Array, *indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        last = jnp.stack([jnp.int32(a - b) for a, b in zip(shape, window, strict=True)])
        corners = jnp.clip(find(*map(as_int32, indices)), 0, last)
        return jax.vmap(lambda corner: lax.dynamic_slice(result, corner, window))(corners), corners

    nodes, outputs = splice(cut_out, result, *indices)
    return Patch(nodes, *variables(outputs))


def as_int32(index: jax.Array) -> jax.Array:
    """Clamped first, or a wide index would wrap as it narrows."""
    return jnp.clip(index, 0, min(jnp.iinfo(index.dtype).max, 2**31 - 1)).astype(jnp.int32)


def _slice_corner(*starts: jax.Array) -> jax.Array:
    return jnp.stack(starts)[None]


def _scatter_corners(numbers: Any, ndim: int, index: jax.Array) -> jax.Array:
    places = index.shape[:-1]
    columns = [jnp.zeros(places, jnp.int32)] * ndim
    for i, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        columns[axis] = index[..., i]
    for axis, own in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        columns[axis] = lax.broadcasted_iota(jnp.int32, places, own)
    return jnp.stack(columns, axis=-1).reshape(-1, ndim)
