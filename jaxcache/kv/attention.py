"""`attend`: the one call through which a model uses a cache, or none."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxcache.kv import masks
from jaxcache.kv.blockwise import Keys, attention
from jaxcache.kv.cache import check
from jaxcache.kv.full import FullLayer


def attend(
    layer: FullLayer | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array,
    mask: masks.Mask = masks.causal,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[jax.Array, Any]:
    """Adds `k` and `v` to `layer`, and attends from `q` to all that it then holds.

    Args:
        layer: One layer of a cache, or None to attend among the given tokens alone.
        q: `[batch, tokens, heads, dim]`.
        k, v: `[batch, tokens, kv_heads, dim]`. Each serves `heads // kv_heads` consecutive heads.
        positions: `[batch, tokens]`, -1 for padding, which is not stored and gives zeros.
        mask: Which key positions a query position sees.
        scale: Multiplies the scores. By default, `dim ** -0.5`.
        soft_cap: Bounds the scaled scores to `soft_cap * tanh(score / soft_cap)`.

    Returns:
        The output, shaped like `q`, and the new layer.

    >>> from jaxcache import kv
    >>> layer = kv.Full().init(batch=1, max_length=8, kv_heads=1, head_dim=4)
    >>> x = jnp.ones((1, 3, 1, 4))
    >>> out, layer = kv.attend(layer, x, x, x, jnp.array([[-1, 0, 1]]))
    >>> layer.positions.tolist()
    [[0, 1, -1, -1, -1, -1, -1, -1]]
    """
    positions = jnp.asarray(positions)
    _check_shapes(q, k, v, positions)
    if isinstance(soft_cap, int | float) and soft_cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, not {soft_cap}")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    positions = positions.astype(jnp.int32)
    if layer is None:
        keys = Keys(k.transpose(0, 2, 1, 3), v.transpose(0, 2, 3, 1), positions, k.dtype, False)
        return attention(q, positions, keys, mask, scale, soft_cap), None
    layer = layer.write(k, v, positions)
    if not isinstance(layer.overflowed, jax.core.Tracer):
        check(layer)
    keys = Keys(layer.keys, layer.values, layer.positions, layer.dtype, True)
    out = attention(q, positions, keys, mask, scale, soft_cap)
    return jnp.where(layer.overflowed[:, None, None, None], jnp.nan, out), layer


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> None:
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and q.shape[:2] == k.shape[:2] == positions.shape
        and q.shape[3] == k.shape[3]
        and q.shape[2] % k.shape[2] == 0
    ):
        raise ValueError(
            "attend takes q [batch, tokens, heads, dim], k and v [batch, tokens, kv_heads, dim] "
            "with heads a multiple of kv_heads, and positions [batch, tokens]; "
            f"got {q.shape}, {k.shape}, {v.shape} and {positions.shape}"
        )
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, not {positions.dtype}")
