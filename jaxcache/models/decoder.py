"""One decoder for Llama, Mistral, Qwen and Gemma, which differ only in their settings."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcache import kv
from jaxcache.kv.steps import last_token
from jaxcache.models.layers import ACTIVATIONS, Embedding, Linear, RMSNorm
from jaxcache.models.rope import Rope, Rotation
from jaxcache.models.stacks import own_head, through


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    windows: tuple[int | None, ...]  # for each layer; None where it sees the whole text
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float = 1e-6
    activation: str = "silu"
    rope: Rope = dataclasses.field(default_factory=Rope)
    window_rope: Rope | None = None  # for the layers with a window, if they have their own
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # Gemma scales its embeddings, counts its norms from one, and norms each branch's output too.
    is_gemma: bool = False
    query_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    tied_embeddings: bool = False
    dtype: Any = jnp.float32

    def init_cache(self, batch: int, max_length: int, kind: Any = None) -> kv.Layers:
        shape = batch, max_length, self.kv_heads, self.head_dim, self.dtype
        return kv.Layers(kv.kind_for(_mask(window), kind).init(*shape) for window in self.windows)

    def norm(self, width: int) -> RMSNorm:
        return RMSNorm(width, eps=self.norm_eps, dtype=self.dtype, from_one=self.is_gemma)


def _mask(window: int | None) -> kv.masks.Mask:
    return kv.masks.causal if window is None else kv.masks.sliding(window)


class Attention(nnx.Module):
    def __init__(self, c: DecoderConfig, window: int | None) -> None:
        linear = functools.partial(Linear, c.width, bias=c.qkv_bias, dtype=c.dtype)
        self.q_proj = linear(c.heads * c.head_dim)
        self.k_proj = linear(c.kv_heads * c.head_dim)
        self.v_proj = linear(c.kv_heads * c.head_dim)
        self.o_proj = Linear(c.heads * c.head_dim, c.width, bias=c.output_bias, dtype=c.dtype)
        self.q_norm = c.norm(c.head_dim) if c.qk_norm else None
        self.k_norm = c.norm(c.head_dim) if c.qk_norm else None
        self.head_dim, self.window = c.head_dim, window
        self.scale, self.cap = c.query_scale, c.attention_cap

    def __call__(
        self, x: jax.Array, cache: Any, step: kv.Step, rotate: Rotation
    ) -> tuple[jax.Array, Any]:
        q, k, v = (p.heads(x, self.head_dim) for p in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mask = _mask(self.window)
        out, cache = kv.attend(cache, rotate(q), rotate(k), v, step, mask, self.scale, self.cap)
        return self.o_proj.of_heads(out), cache


class MLP(nnx.Module):
    def __init__(self, c: DecoderConfig) -> None:
        linear = functools.partial(Linear, bias=c.mlp_bias, dtype=c.dtype)
        self.gate_proj = linear(c.width, c.mlp_width)
        self.up_proj = linear(c.width, c.mlp_width)
        self.down_proj = linear(c.mlp_width, c.width)
        self.activation = c.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, c: DecoderConfig, window: int | None) -> None:
        self.input_layernorm = c.norm(c.width)
        self.self_attn = Attention(c, window)
        self.post_attention_layernorm = c.norm(c.width)
        self.pre_feedforward_layernorm = c.norm(c.width) if c.is_gemma else None
        self.mlp = MLP(c)
        self.post_feedforward_layernorm = c.norm(c.width) if c.is_gemma else None

    @jax.jit(static_argnums=5)  # so that the layers are traced once between them
    def __call__(
        self, x: jax.Array, cache: Any, step: kv.Step, rotate: Rotation, last_only: bool
    ) -> tuple[jax.Array, Any]:
        attended, cache = self.self_attn(self.input_layernorm(x), cache, step, rotate)
        if last_only:
            x, attended = last_token(x, step.positions), last_token(attended, step.positions)
        before, after = self.pre_feedforward_layernorm, self.post_feedforward_layernorm
        if before is None or after is None:
            x += attended
            return x + self.mlp(self.post_attention_layernorm(x)), cache
        x += self.post_attention_layernorm(attended)
        return x + after(self.mlp(before(x))), cache


class Stack(nnx.Module):
    def __init__(self, c: DecoderConfig) -> None:
        self.embed_tokens = Embedding(c.vocab_size, c.width, dtype=c.dtype)
        self.layers = nnx.List([Block(c, window) for window in c.windows])
        self.norm = c.norm(c.width)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        c = self.config = config
        self.model = Stack(c)
        self.lm_head = own_head(c)

    def __call__(
        self,
        cache: Sequence[Any] | None,
        tokens: jax.Array,
        positions: jax.Array,
        *,
        last_only: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Logits in fp32, `[batch, tokens or 1, vocab]`, and the new cache."""
        c, blocks, step = self.config, self.model.layers, kv.step(positions, cache)
        x = self.model.embed_tokens(tokens, step.positions)
        if c.is_gemma:  # It was trained with the scale rounded to its dtype.
            x *= float(np.array(c.width**0.5).astype(c.dtype))
        ropes = {
            rope: rope.at(step.positions, c.head_dim) for rope in (c.rope, c.window_rope) if rope
        }

        def run(block: Block, x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
            rotate = ropes[c.window_rope if block.self_attn.window and c.window_rope else c.rope]
            narrows = last_only and block is blocks[-1] and x.shape[1] != 1
            return block(x, layer, step, rotate, narrows)

        x, cache = through(blocks, x, cache, run)
        logits = (self.lm_head or self.model.embed_tokens).logits(self.model.norm(x))
        if c.logit_cap is not None:
            logits = c.logit_cap * jnp.tanh(logits / c.logit_cap)
        return logits, cache
