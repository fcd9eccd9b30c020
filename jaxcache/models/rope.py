"""Rotary position embeddings, pairing channel `i` with channel `i + dim / 2`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rotation(NamedTuple):
    """Where each pair's first and second channel go: `[batch, tokens, 1, 2, dim / 2]`."""

    first: jax.Array
    second: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates `x`, `[batch, tokens, heads, dim]`."""
        # Broadcasts, not the usual concatenation, which XLA's CPU code does not vectorise.
        pairs = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
        return (pairs[..., :1, :] * self.first + pairs[..., 1:, :] * self.second).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Rope:
    """`factor` slows the rotations, to stretch the context.

    With `band`, as in Llama 3.1, it spares the fast ones: those that made more than `band[1]`
    turns in `trained_length` positions keep their speed, those under `band[0]` slow fully, and
    those between are blended. YaRN blends by channel, not by turns, and has a `gain`.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    band: tuple[float, float] | None = None
    trained_length: int = 0
    is_yarn: bool = False
    gain: float = 1.0

    def frequencies(self, dim: int) -> np.ndarray:
        speeds = self.theta ** -(np.arange(0, dim, 2) / dim)
        turns = speeds * self.trained_length / (2 * np.pi)
        kept = np.interp(turns, self.band, (0, 1)) if self.band else 0
        if self.band and self.is_yarn:
            ratios = self.trained_length / (2 * np.pi * np.array(self.band))
            slow, fast = dim / 2 * np.log(ratios) / np.log(self.theta)
            ends = max(np.floor(fast), 0), min(np.ceil(slow), dim - 1)
            kept = np.interp(np.arange(dim // 2), (ends[0], max(ends[1], ends[0] + 1e-3)), (1, 0))
        return (speeds * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, dim: int) -> Rotation:
        angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(dim)
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
        return Rotation(jnp.stack([cos, sin], axis=-2), jnp.stack([-sin, cos], axis=-2))
