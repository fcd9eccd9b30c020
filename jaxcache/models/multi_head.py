"""Flax's attention layer, decoding through a `kv` cache."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcache import kv
from jaxcache.kv.cache import grown

_OPTIONS = {"rngs", "sow_weights", "is_causal", "out_sharding", "qkv_sharding"}


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, with the same weights and arguments.

    When it decodes it takes any number of tokens in a call, in a cache of any kind, and a full
    cache is an error. `cache` is the variable that holds the layer, for the functions of `kv`.

    >>> attention = MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    >>> attention.init_cache((1, 16, 8), kind=kv.Sliding(4))
    >>> attention(jnp.ones((1, 10, 8))).shape
    (1, 10, 8)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cache: Any = nnx.data(None)

    def init_cache(self, input_shape: Any, dtype: Any = jnp.float32, kind: Any = None) -> None:
        """For `[batch..., max_length, features]`. A ring's window is a mask too."""
        *batch, max_length, _ = input_shape
        sizes = math.prod(batch), max_length, self.num_kv_heads, self.head_dim
        layer = kv.kind_for(kv.masks.causal, kind).init(*sizes, dtype)
        self.cache = nnx.Cache(grown(layer, max_length))

    def __call__(
        self,
        inputs_q: Any,
        inputs_k: Any = None,
        inputs_v: Any = None,
        *,
        mask: Any = None,
        deterministic: bool | None = None,
        decode: bool | None = None,
        positions: Any = None,
        **options: Any,
    ) -> Any:
        """`positions`, `[batch..., tokens]`, are -1 for padding. By default they run on."""
        if not (self.decode if decode is None else decode):
            settings = {"mask": mask, "deterministic": deterministic, "decode": decode}
            return super().__call__(inputs_q, inputs_k, inputs_v, **settings, **options)
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"MultiHeadAttention takes no argument {unknown.pop()!r}")
        if self.cache is None:
            raise ValueError("there is no cache to decode with: call init_cache first")
        drops = self.dropout_rate and not (
            self.deterministic if deterministic is None else deterministic
        )
        if (
            drops
            or options.get("sow_weights")
            or self.attention_fn is not nnx.dot_product_attention
        ):
            raise ValueError("decoding takes no dropout, sow_weights or attention_fn")
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v
        sharded = {"out_sharding": options.get("qkv_sharding")}
        q, k = self.query(inputs_q, **sharded), self.key(inputs_k, **sharded)
        v = self.value(inputs_v, **sharded)
        if self.query_ln is not None and self.key_ln is not None:
            q, k = self.query_ln(q), self.key_ln(k)

        layer, (*batch, tokens) = self.cache.get_value(), q.shape[:-2]
        layer = kv.reserve(layer, tokens)
        if positions is None:
            positions = layer.lengths[:, None] + jnp.arange(tokens)
        step = kv.step(jnp.reshape(jnp.asarray(positions), (-1, tokens)), layer)
        seen = layer.made_for if layer.is_sliding else kv.masks.causal
        if mask is not None:
            seen &= _Given.of(jnp.asarray(mask, bool), batch, step)
        rows = [x.reshape(-1, *x.shape[-3:]) for x in (q, k, v)]
        out, layer = kv.attend(layer, rows[0], rows[1], rows[2], step, seen)
        self.cache.set_value(layer)
        return self.out(out.reshape(q.shape), out_sharding=options.get("out_sharding"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Given(kv.masks.Mask):
    """Flax's mask, `[batch..., 1, tokens, max_length]`, whose keys are numbered by position."""

    values: jax.Array
    starts: jax.Array

    @classmethod
    def of(cls, mask: jax.Array, batch: list[int], step: kv.Step) -> "_Given":
        if mask.ndim > 2 and mask.shape[-3] != 1:
            raise ValueError(f"a mask for decoding is the same for all heads, and not {mask.shape}")
        tokens, length = step.positions.shape[1], mask.shape[-1]
        values = jnp.broadcast_to(mask, (*batch, 1, tokens, length)).reshape(-1, tokens, length)
        # Each row's real tokens first, so that a position finds its row of the mask.
        order = jnp.argsort(step.positions < 0, axis=1, stable=True)
        return cls(jnp.take_along_axis(values, order[..., None], axis=1), step.starts)

    def __call__(self, query: jax.Array, key: jax.Array) -> jax.Array:
        rows = jnp.arange(len(self.values))[:, None, None]
        return self.values.at[rows, query - self.starts[rows], key].get(mode="clip")
