"""Whisper: an encoder of audio, and a decoder of text that attends to it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcache import kv
from jaxcache.kv.products import project
from jaxcache.kv.steps import last_token
from jaxcache.models.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, weight
from jaxcache.models.stacks import own_head, through

_gelu = ACTIVATIONS["gelu"]


@dataclasses.dataclass(frozen=True)
class StackConfig:
    layers: int
    heads: int
    mlp_width: int
    length: int  # the most positions


@dataclasses.dataclass(frozen=True)
class WhisperConfig:
    vocab_size: int
    width: int
    mel_bins: int
    encoder: StackConfig
    decoder: StackConfig
    activation: str = "gelu"
    tied_embeddings: bool = True
    dtype: Any = jnp.float32

    def init_cache(self, batch: int, max_length: int, kind: Any = None) -> kv.Layers:
        """For each layer of the decoder, its own keys and the encoder's."""
        heads = self.decoder.heads, self.width // self.decoder.heads, self.dtype
        own = kv.kind_for(kv.masks.causal, kind)
        return kv.Layers(
            (
                own.init(batch, max_length, *heads),
                kv.Cross().init(batch, self.encoder.length, *heads),
            )
            for _ in range(self.decoder.layers)
        )


class Attention(nnx.Module):
    def __init__(self, c: WhisperConfig, heads: int) -> None:
        linear = functools.partial(Linear, c.width, c.width, dtype=c.dtype)
        self.q_proj, self.v_proj, self.out_proj = (linear(bias=True) for _ in range(3))
        self.k_proj = linear(bias=False)
        self.head_dim = c.width // heads

    def __call__(
        self, x: jax.Array, seen: Any, cache: Any, step: kv.Step, mask: Any, **options: Any
    ) -> tuple[jax.Array, Any]:
        """`seen` gives the keys and values, unless the cache has them."""
        q = self.q_proj.heads(x, self.head_dim)
        k, v = (
            p.heads(seen, self.head_dim) if seen is not None else None
            for p in (self.k_proj, self.v_proj)
        )
        out, cache = kv.attend(cache, q, k, v, step, mask, **options)
        return self.out_proj.of_heads(out), cache


class Block(nnx.Module):
    def __init__(self, c: WhisperConfig, own: StackConfig, *, is_decoder: bool) -> None:
        norm = functools.partial(LayerNorm, c.width, dtype=c.dtype)
        self.self_attn_layer_norm, self.self_attn = norm(), Attention(c, own.heads)
        self.encoder_attn_layer_norm = norm() if is_decoder else None
        self.encoder_attn = Attention(c, own.heads) if is_decoder else None
        self.final_layer_norm = norm()
        self.fc1 = Linear(c.width, own.mlp_width, bias=True, dtype=c.dtype)
        self.fc2 = Linear(own.mlp_width, c.width, bias=True, dtype=c.dtype)
        self.activation = c.activation

    @jax.jit  # so that the layers are traced once between them
    def __call__(
        self, x: jax.Array, audio: Any, cache: Any, step: kv.Step
    ) -> tuple[jax.Array, Any]:
        (own, cross), everything = cache or (None, None), kv.masks.bidirectional
        mask = everything if self.encoder_attn is None else kv.masks.causal
        normed = self.self_attn_layer_norm(x)
        y, own = self.self_attn(normed, normed, own, step, mask)
        x += y
        if self.encoder_attn is not None and self.encoder_attn_layer_norm is not None:
            frames = None if audio is None else _all_positions(audio)
            normed = self.encoder_attn_layer_norm(x)
            y, cross = self.encoder_attn(
                normed, audio, cross, step, everything, key_positions=frames
            )
            x += y
        x += self.fc2(ACTIVATIONS[self.activation](self.fc1(self.final_layer_norm(x))))
        return x, cache and (own, cross)


class Conv(nnx.Module):
    """Over three frames, as a product with those frames side by side."""

    def __init__(self, inputs: int, outputs: int, stride: int, dtype: Any) -> None:
        self.weight, self.bias = weight((outputs, inputs, 3), dtype), weight((outputs,), dtype)
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        padded, kernel = jnp.pad(x, ((0, 0), (1, 1), (0, 0))), self.weight.get_value()
        frames = jnp.stack([padded[:, i : i + x.shape[1] : self.stride] for i in range(3)], axis=-1)
        y = project(frames.reshape(*frames.shape[:2], -1), kernel.reshape(len(kernel), -1))
        return y + self.bias.get_value()


class Encoder(nnx.Module):
    def __init__(self, c: WhisperConfig) -> None:
        self.conv1, self.conv2 = (
            Conv(c.mel_bins, c.width, 1, c.dtype),
            Conv(c.width, c.width, 2, c.dtype),
        )
        self.embed_positions = Embedding(c.encoder.length, c.width, dtype=c.dtype)
        self.layers = nnx.List(
            [Block(c, c.encoder, is_decoder=False) for _ in range(c.encoder.layers)]
        )
        self.layer_norm = LayerNorm(c.width, dtype=c.dtype)

    def __call__(self, features: jax.Array) -> jax.Array:
        x = _gelu(self.conv2(_gelu(self.conv1(jnp.swapaxes(features, 1, 2)))))
        x += self.embed_positions.weight.get_value()
        step = kv.step(_all_positions(x))
        for block in self.layers:
            x, _ = block(x, None, None, step)
        return self.layer_norm(x)


class Decoder(nnx.Module):
    def __init__(self, c: WhisperConfig) -> None:
        self.embed_tokens = Embedding(c.vocab_size, c.width, dtype=c.dtype)
        self.embed_positions = Embedding(c.decoder.length, c.width, dtype=c.dtype)
        self.layers = nnx.List(
            [Block(c, c.decoder, is_decoder=True) for _ in range(c.decoder.layers)]
        )
        self.layer_norm = LayerNorm(c.width, dtype=c.dtype)


class Parts(nnx.Module):
    def __init__(self, c: WhisperConfig) -> None:
        self.encoder, self.decoder = Encoder(c), Decoder(c)


class Whisper(nnx.Module):
    def __init__(self, config: WhisperConfig) -> None:
        c = self.config = config
        self.model = Parts(c)
        self.proj_out = own_head(c)

    def __call__(
        self,
        cache: Sequence[Any] | None,
        tokens: jax.Array,
        positions: jax.Array,
        *,
        last_only: bool = False,
        input_features: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """`input_features`, `[batch, mel_bins, frames]`, are needed only until a cache has them."""
        c, decoder, step = self.config, self.model.decoder, kv.step(positions, cache)
        wanted = step.positions.shape[0], c.mel_bins, 2 * c.encoder.length
        given = getattr(input_features, "shape", None)
        if given != wanted and (given is not None or cache is None):
            raise ValueError(f"input_features must have shape {wanted}, not {given}")
        audio = None if input_features is None else self.model.encoder(input_features)
        x = decoder.embed_tokens(tokens, step.positions)
        x += decoder.embed_positions(step.positions, step.positions)
        x, cache = through(
            decoder.layers, x, cache, lambda block, x, layer: block(x, audio, layer, step)
        )
        x = decoder.layer_norm(last_token(x, step.positions) if last_only else x)
        logits = (self.proj_out or decoder.embed_tokens).logits(x)
        return logits, cache


def _all_positions(x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
