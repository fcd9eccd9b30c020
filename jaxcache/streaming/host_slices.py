"""Reading and writing parts of an array on the host, under jit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.graph.patches import as_int32
from jaxcache.memory.tiers import traced_in

_UNROLLED_BLOCKS = 4


class Request(NamedTuple):
    """A `Fetch` with its values filled in."""

    array: Any
    indices: tuple[Any, ...]
    start: Any


def bring(request: Request, shape: tuple[int, ...]) -> jax.Array:
    """The part of a host array that `request` names, on the device. For use under jit."""
    array, indices, start = request

    def block(start: Any, shape: tuple[int, ...]) -> jax.Array:
        start = start if isinstance(start, int) else as_int32(start)
        starts = [lax.convert_element_type(i, jnp.int32) for i in (*indices, start)]
        starts = (starts + [jnp.int32(0)] * array.ndim)[: array.ndim]
        sizes = (1,) * len(indices) + shape
        part = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
        return jax.device_put(part, jax.memory.Space.Device).reshape(shape)

    if start is None and not indices:
        return jax.device_put(array, jax.memory.Space.Device)
    if start is None or jnp.ndim(start) == 0:
        return block(0 if start is None else start, shape)
    # XLA cannot gather from the host, but it can copy one slice at a time.
    return lax.map(lambda row: block(row, (1, *shape[1:]))[0], start.reshape(-1))


def write_rows(target: Any, rows: Any, start: Any) -> Any:
    starts = [jnp.int32(start), *[jnp.int32(0)] * (target.ndim - 1)]
    return lax.dynamic_update_slice(target, rows, starts, allow_negative_indices=False)


def write_blocks(target: Any, blocks: jax.Array, corners: jax.Array) -> Any:
    """Writes a `Patch` into a host array. XLA cannot scatter there, but it can copy one slice."""

    def write(i: Any, target: Any) -> Any:
        block = jax.device_put(blocks[i], jax.memory.Space.Host)
        return lax.dynamic_update_slice(
            target, block, list(corners[i]), allow_negative_indices=False
        )

    target = traced_in(target, "host")  # An abstract host argument is typed as on the device.
    # A loop would have to end before the next stage's copies could start.
    if len(blocks) <= _UNROLLED_BLOCKS:
        return functools.reduce(lambda target, i: write(i, target), range(len(blocks)), target)
    return lax.fori_loop(0, len(blocks), write, target)
