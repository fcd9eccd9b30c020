"""Mamba: a convolution and a selective recurrence in place of attention."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcache import kv
from jaxcache.kv.steps import last_token
from jaxcache.models.layers import ACTIVATIONS, Embedding, Linear, RMSNorm, weight
from jaxcache.models.stacks import own_head, through


@dataclasses.dataclass(frozen=True)
class MambaConfig:
    vocab_size: int
    width: int
    inner_width: int
    state_size: int
    step_rank: int
    conv_width: int
    layers: int
    norm_eps: float = 1e-5
    activation: str = "silu"
    bias: bool = False
    conv_bias: bool = True
    tied_embeddings: bool = True
    dtype: Any = jnp.float32

    def init_cache(self, batch: int, max_length: int, kind: Any = None) -> kv.Layers:
        """A `kv.Recurrent` gives its `spare`. The kinds that store keys have nothing to store."""
        spare = kind.spare if isinstance(kind, kv.Recurrent) else 0
        convolution, recurrent = kv.Convolution(self.conv_width, spare), kv.Recurrent(spare)
        shape = self.state_size, self.inner_width
        return kv.Layers(
            (convolution.init(batch, self.inner_width), recurrent.init(batch, shape))
            for _ in range(self.layers)
        )


class DepthwiseConv(nnx.Module):
    def __init__(self, c: MambaConfig) -> None:
        self.weight = weight((c.inner_width, 1, c.conv_width), c.dtype)
        self.bias = weight((c.inner_width,), c.dtype) if c.conv_bias else None

    def __call__(self, x: jax.Array, cache: Any, step: kv.Step) -> tuple[jax.Array, Any]:
        y, cache = kv.convolve(cache, x, self.weight.get_value()[:, 0], step)
        return y if self.bias is None else y + self.bias.get_value(), cache


class Mixer(nnx.Module):
    def __init__(self, c: MambaConfig) -> None:
        linear = functools.partial(Linear, dtype=c.dtype)
        self.in_proj = linear(c.width, 2 * c.inner_width, bias=c.bias)
        self.conv1d = DepthwiseConv(c)
        self.x_proj = linear(c.inner_width, c.step_rank + 2 * c.state_size, bias=False)
        self.dt_proj = linear(c.step_rank, c.inner_width, bias=True)
        self.A_log = weight((c.inner_width, c.state_size), c.dtype)
        self.D = weight((c.inner_width,), c.dtype)
        self.out_proj = linear(c.inner_width, c.width, bias=c.bias)
        self.config = c

    def __call__(self, x: jax.Array, cache: Any, step: kv.Step) -> tuple[jax.Array, Any]:
        c, (inputs, states) = self.config, cache or (None, None)
        x, gate = jnp.split(self.in_proj(x), 2, axis=-1)
        x, inputs = self.conv1d(x, inputs, step)
        x = ACTIVATIONS[c.activation](x)
        delta, B, C = jnp.split(self.x_proj(x), [c.step_rank, c.step_rank + c.state_size], axis=-1)
        delta = jax.nn.softplus(self.dt_proj(delta))
        A = -jnp.exp(self.A_log.get_value().astype(x.dtype)).T

        def update(state: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
            """The state is `[batch, state_size, inner_width]`, with its long axis last."""
            x, delta, B, C = token
            state = jnp.exp(delta[:, None] * A) * state + B[:, :, None] * (delta * x)[:, None]
            return state, (state * C[:, :, None]).sum(axis=1)

        initial = jnp.zeros((x.shape[0], *A.shape), x.dtype)
        y, states = kv.recur(states, update, initial, (x, delta, B, C), step)
        y = (y + x * self.D.get_value()) * jax.nn.silu(gate)
        return self.out_proj(y), cache and (inputs, states)


class Block(nnx.Module):
    def __init__(self, c: MambaConfig) -> None:
        self.norm = RMSNorm(c.width, eps=c.norm_eps, dtype=c.dtype)
        self.mixer = Mixer(c)

    @jax.jit  # so that the layers are traced once between them
    def __call__(self, x: jax.Array, cache: Any, step: kv.Step) -> tuple[jax.Array, Any]:
        y, cache = self.mixer(self.norm(x), cache, step)
        return x + y, cache


class Backbone(nnx.Module):
    def __init__(self, c: MambaConfig) -> None:
        self.embeddings = Embedding(c.vocab_size, c.width, dtype=c.dtype)
        self.layers = nnx.List([Block(c) for _ in range(c.layers)])
        self.norm_f = RMSNorm(c.width, eps=c.norm_eps, dtype=c.dtype)


class Mamba(nnx.Module):
    def __init__(self, c: MambaConfig) -> None:
        self.backbone = Backbone(c)
        self.lm_head = own_head(c)

    def __call__(
        self,
        cache: Sequence[Any] | None,
        tokens: jax.Array,
        positions: jax.Array,
        *,
        last_only: bool = False,
    ) -> tuple[jax.Array, Any]:
        blocks, step = self.backbone.layers, kv.step(positions)
        x = self.backbone.embeddings(tokens, step.positions)
        x, cache = through(blocks, x, cache, lambda block, x, layer: block(x, layer, step))
        x = self.backbone.norm_f(last_token(x, step.positions) if last_only else x)
        logits = (self.lm_head or self.backbone.embeddings).logits(x)
        return logits, cache
