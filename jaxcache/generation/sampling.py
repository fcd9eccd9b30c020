"""Choosing the next token from logits."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# What a row gives instead of a token when its logits are not numbers.
NO_TOKEN = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Settings are arrays, so that new values compile nothing. None turns one off."""

    seed: jax.Array | None = None
    temperature: jax.Array | None = None
    top_k: jax.Array | None = None
    top_p: jax.Array | None = None

    @classmethod
    def of(cls, temperature: float, top_k: int | None, top_p: float | None, seed: int) -> Self:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        if not 0 <= seed < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
        if np.float32(temperature) < np.finfo(np.float32).tiny:
            return cls()
        settings = (
            np.array(divmod(seed, 2**32), np.uint32),
            np.float32(temperature),
            None if top_k is None else np.float32(top_k),
            None if top_p in (None, 1) else np.float32(top_p),
        )
        return cls(*jax.device_put(settings))

    def __call__(self, logits: jax.Array, positions: jax.Array, rows: Any = None) -> jax.Array:
        """A token for each row, `[batch, 1]`. A draw depends only on seed, position and `rows`."""
        logits = logits.astype(jnp.float32)
        top = logits.max(axis=-1, keepdims=True)
        broken = is_broken(logits)
        if self.seed is not None and self.temperature is not None:
            logits = self.filter((logits - top) / self.temperature)
            key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")

            def noise(row: jax.Array, position: jax.Array) -> jax.Array:
                own = jax.random.fold_in(jax.random.fold_in(key, row), position)
                return jax.random.gumbel(own, logits.shape[1:], jnp.float32)

            logits += jax.vmap(noise)(jnp.arange(len(logits)) if rows is None else rows, positions)
            top = logits.max(axis=-1, keepdims=True)
        # `argmax`, from two reductions that XLA vectorises on CPU, unlike its own.
        tokens = jnp.arange(logits.shape[-1], dtype=jnp.int32)
        first = jnp.where(logits == top, tokens, len(tokens)).min(axis=-1)
        return jnp.where(broken, NO_TOKEN, first)[:, None]

    def filter(self, logits: jax.Array) -> jax.Array:
        """`logits`, whose largest is 0, with -inf for those that top-k and then top-p drop."""
        if self.top_k is not None:
            logits = _keep_until(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p is not None:
            logits = _keep_until(logits, jax.nn.softmax(logits), self.top_p)
        return logits


def is_broken(logits: jax.Array) -> jax.Array:
    return jnp.isnan(logits).any(axis=-1) | jnp.isinf(logits.max(axis=-1))


def _keep_until(logits: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """Keeps the fewest of the largest `logits` whose `weights` reach `total`, and their equals.

    The bits of a float's magnitude sort as it does, so the cut is found one bit at a time. That is
    31 sums, which take far less than sorting a vocabulary.
    """
    distance = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def set_bit(i: jax.Array, cut: jax.Array) -> jax.Array:
        trial = cut | (jnp.int32(1 << 30) >> i.astype(jnp.int32))
        nearer = jnp.where(distance < trial, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(nearer < total, trial, cut)

    cut = lax.fori_loop(0, 31, set_bit, jnp.zeros_like(distance[:, :1]))
    return jnp.where(distance <= cut, logits, -jnp.inf)
