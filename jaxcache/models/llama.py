"""The decoder of the Llama family."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcache import kv
from jaxcache.models.layers import Embedding, Linear, RMSNorm
from jaxcache.models.linear import project
from jaxcache.models.rope import Rope, Rotation

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float = 1e-6
    activation: str = "silu"
    rope: Rope = dataclasses.field(default_factory=Rope)
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    dtype: Any = jnp.float32

    def init_cache(self, batch: int, max_length: int, kind: Any = None) -> tuple[Any, ...]:
        kind = kv.Full() if kind is None else kind
        shape = batch, max_length, self.kv_heads, self.head_dim
        return tuple(kind.init(*shape, dtype=self.dtype) for _ in range(self.layers))


class Attention(nnx.Module):
    def __init__(self, c: LlamaConfig) -> None:
        linear = functools.partial(Linear, bias=c.attention_bias, dtype=c.dtype)
        self.q_proj = linear(c.width, c.heads * c.head_dim)
        self.k_proj = linear(c.width, c.kv_heads * c.head_dim)
        self.v_proj = linear(c.width, c.kv_heads * c.head_dim)
        self.o_proj = linear(c.heads * c.head_dim, c.width)
        self.head_dim = c.head_dim

    def __call__(
        self, x: jax.Array, cache: Any, positions: jax.Array, rotate: Rotation
    ) -> tuple[jax.Array, Any]:
        q, k, v = (
            linear(x).reshape(*positions.shape, -1, self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        out, cache = kv.attend(cache, rotate(q), rotate(k), v, positions)
        return self.o_proj(out.reshape(*positions.shape, -1)), cache


class MLP(nnx.Module):
    def __init__(self, c: LlamaConfig) -> None:
        linear = functools.partial(Linear, bias=c.mlp_bias, dtype=c.dtype)
        self.gate_proj = linear(c.width, c.mlp_width)
        self.up_proj = linear(c.width, c.mlp_width)
        self.down_proj = linear(c.mlp_width, c.width)
        self.activation = c.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, c: LlamaConfig) -> None:
        self.input_layernorm = RMSNorm(c.width, eps=c.norm_eps, dtype=c.dtype)
        self.self_attn = Attention(c)
        self.post_attention_layernorm = RMSNorm(c.width, eps=c.norm_eps, dtype=c.dtype)
        self.mlp = MLP(c)

    @jax.jit  # so that the layers are traced once between them
    def __call__(
        self,
        x: jax.Array,
        cache: Any,
        positions: jax.Array,
        rotate: Rotation,
        wanted: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """With `wanted`, `[batch]`, only that token of each row goes on after attention."""
        attended, cache = self.self_attn(self.input_layernorm(x), cache, positions, rotate)
        x += attended
        if wanted is not None:
            x = jnp.take_along_axis(x, wanted[:, None, None], axis=1)
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    def __init__(self, config: LlamaConfig) -> None:
        c = self.config = config
        embedding = functools.partial(Embedding, c.vocab_size, c.width, dtype=c.dtype)
        self.embed_tokens = embedding()
        self.layers = nnx.List([Block(c) for _ in range(c.layers)])
        self.norm = RMSNorm(c.width, eps=c.norm_eps, dtype=c.dtype)
        self.lm_head = None if c.tied_embeddings else embedding()

    def __call__(
        self,
        cache: Sequence[Any] | None,
        tokens: jax.Array,
        positions: jax.Array,
        *,
        last_only: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Logits in fp32, `[batch, tokens or 1, vocab]`, and the new cache."""
        positions = jnp.asarray(positions)
        x = self.embed_tokens(jnp.where(positions < 0, 0, tokens))
        rotate = self.config.rope.at(positions, self.config.head_dim)
        written = []
        for block, layer in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            narrows = last_only and block is self.layers[-1] and positions.shape[1] > 1
            x, layer = block(x, layer, positions, rotate, positions.argmax(1) if narrows else None)
            written.append(layer)
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return project(self.norm(x), head.weight.get_value()), cache and tuple(written)
