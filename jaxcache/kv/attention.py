"""`attend`: the one call through which a model uses a cache, or none."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxcache.kv import kernels, masks
from jaxcache.kv.blockwise import Attention
from jaxcache.kv.cache import with_faults_shown
from jaxcache.kv.codecs import Plain
from jaxcache.kv.faults import Fault, noted
from jaxcache.kv.layer import AttentionLayer
from jaxcache.kv.sources import Rows
from jaxcache.kv.steps import Step, step


def attend(
    layer: Any,
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    positions: jax.Array | Step,
    mask: masks.MaskLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    *,
    key_positions: jax.Array | None = None,
    latent: bool = False,
) -> tuple[jax.Array, Any]:
    """Adds `k` and `v` to `layer`, and attends from `q` to all that it then holds.

    Args:
        layer: One layer of a cache, of any kind, or None to attend to the given keys alone.
        q: `[batch, tokens, heads, dim]`.
        k, v: `[batch, tokens, kv_heads, dim]`. Each serves `heads // kv_heads` consecutive heads.
            None for a `Cross` layer that has been filled.
        positions: `[batch, tokens]`, -1 for padding, which is not stored and gives zeros. Or the
            `Step` that `kv.step` made of them.
        mask: Which key positions a query position sees: by default `causal` or, for
            cross-attention, all.
        scale: Multiplies the scores. By default, `dim ** -0.5`.
        soft_cap: Bounds the scaled scores to `soft_cap * tanh(score / soft_cap)`.
        key_positions: For cross-attention, those of `k` and `v`, which have their own length.
        latent: For MLA: each key is its value followed by `k`, and `q` is as wide as the two.

    Returns:
        The output, with the heads of `q` and the width of `v`, and the new layer.

    >>> from jaxcache import kv
    >>> layer = kv.Full().init(batch=1, max_length=8, kv_heads=1, head_dim=4)
    >>> x = jnp.ones((1, 3, 1, 4))
    >>> out, layer = kv.attend(layer, x, x, x, jnp.array([[-1, 0, 1]]))
    >>> layer.positions.tolist()
    [[0, 1, -1, -1, -1, -1, -1, -1]]
    """
    q, shape = jnp.asarray(q), jnp.shape(_positions_in(positions))
    if layer is not None and not isinstance(layer, AttentionLayer):
        raise TypeError(f"attend takes one layer of keys and values, not a {type(layer).__name__}")
    is_cross = key_positions is not None if layer is None else layer.is_cross
    if is_cross and k is not None and key_positions is None:
        key_positions = jnp.broadcast_to(jnp.arange(k.shape[1]), k.shape[:2])
    _check(layer, q, k, v, shape, key_positions, latent)
    if isinstance(soft_cap, int | float) and soft_cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, not {soft_cap}")
    seen = masks.as_mask(
        (masks.bidirectional if is_cross else masks.causal) if mask is None else mask
    )
    now = step(positions, layer)
    if seen.counts_columns:
        if layer is not None:
            raise ValueError("packed sequences take no cache: give layer=None")
        now = step(jnp.where(now.positions >= 0, jnp.arange(shape[1]), -1))
    of_keys = now if key_positions is None else step(key_positions)

    codec: Any = Plain(k.dtype) if layer is None else layer.codec  # type: ignore[union-attr]
    rank = 0 if not latent else layer.sizes[2] if v is None else v.shape[-1]
    parts = jnp.split(q, [rank], axis=-1) if latent else [q]
    queries = jnp.concatenate([codec.rotate(part) for part in parts], axis=-1)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if isinstance(scale, jax.Array):  # which may have a gradient
        queries, scale = queries * scale, 1.0
    attention = Attention(queries, now.positions, None, seen, scale, soft_cap, codec, latent)

    if layer is None:
        if not is_cross:  # Each position 0 begins another sequence.
            sequences = jnp.cumsum(now.positions == 0, axis=1)
            attention = dataclasses.replace(attention, sequences=sequences)
        blockwise = functools.partial(_uncached, of_keys.positions)
        return kernels.uncached(attention, k, v, blockwise, not is_cross).astype(q.dtype), None
    encoded = (None if x is None else codec.encode(jnp.asarray(x)) for x in (k, v))
    out, layer = layer.attend(attention, next(encoded), next(encoded), of_keys)
    is_cut = (now.counts > 0) & (layer.lengths < seen.least_length())
    layer = layer.replace(faults=noted(layer.faults, Fault.HALF_A_PREFIX, is_cut))
    return with_faults_shown(codec.rotate(out).astype(q.dtype), layer), layer


def _uncached(positions: jax.Array, attention: Attention, k: Any, v: Any) -> jax.Array:
    return attention(Rows.of_tokens(k, v, positions))


def _positions_in(positions: Any) -> Any:
    return positions.positions if isinstance(positions, Step) else jnp.asarray(positions)


def _check(
    layer: Any, q: Any, k: Any, v: Any, shape: Any, key_positions: Any, latent: bool
) -> None:
    is_cross = layer is not None and layer.is_cross
    if (k is None or v is None) and not (is_cross and k is v):
        raise ValueError("k and v can be None only together, and for a kv.Cross layer")
    if key_positions is not None and layer is not None and not is_cross:
        raise ValueError("key_positions are for cross-attention: give a kv.Cross layer, or None")
    key_shape = shape if key_positions is None else jnp.shape(key_positions)
    fits = k is None or (
        k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and k.shape[:2] == key_shape
    )
    if fits:
        sizes = getattr(layer, "sizes", ()) if k is None else (*k.shape[2:], v.shape[3])
        heads, key_dim, value_dim = sizes
        fits = q.ndim == 4 and q.shape[:2] == shape and shape[0] == key_shape[0]
        fits = fits and q.shape[2] % heads == 0 and q.shape[3] == key_dim + value_dim * latent
    if not fits:
        raise ValueError(
            "attend takes q [batch, tokens, heads, dim], k and v [batch, tokens, kv_heads, dim] "
            "with heads a multiple of kv_heads, and positions [batch, tokens]; got "
            f"{q.shape}, {getattr(k, 'shape', None)}, {getattr(v, 'shape', None)} and {shape}"
        )
    if layer is not None and (shape[0], sizes) != (layer.lengths.shape[0], layer.sizes):
        raise ValueError(
            f"{shape[0]} rows with (kv_heads, head_dim, value_dim) of {sizes} do not suit a cache "
            f"of batch={layer.lengths.shape[0]} and {layer.sizes}"
        )
