"""How keys and values are stored: as they are, or quantized."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GROUP = 32  # channels that share a scale at 4 bits


@dataclasses.dataclass(frozen=True)
class Plain:
    """If it `is_for_cpu`, 16-bit floats are kept as integers.

    On CPU, jax 0.10.2 turns a whole bf16 or fp16 array into fp32 and back to scatter into it.
    """

    dtype: Any
    is_for_cpu: bool = False

    @classmethod
    def for_storing(cls, dtype: Any) -> "Plain":
        return cls(dtype, jax.default_backend() == "cpu")

    @property
    def as_bits(self) -> bool:
        return self.is_for_cpu and self.dtype.itemsize == 2

    def encode(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.dtype)
        return lax.bitcast_convert_type(_constant(x), jnp.uint16) if self.as_bits else x

    def decode(self, stored: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(stored, self.dtype) if self.as_bits else stored

    def rotate(self, x: jax.Array) -> jax.Array:
        return x


class Codes(NamedTuple):
    codes: jax.Array  # uint8; at 4 bits, two to a byte
    scales: jax.Array  # bfloat16 bits: the step of each group, and then the least value of each


@dataclasses.dataclass(frozen=True)
class Packed:
    """Each token is quantized by itself, so slots can be written, dropped and moved singly.

    A Hadamard rotation first spreads the few large channels over all. Without it, 4 bits raise
    perplexity twice as much.
    """

    dtype: Any
    bits: int
    is_for_cpu = False

    def encode(self, x: jax.Array) -> Codes:
        x, dim, top = self.rotate(_constant(x)), x.shape[-1], 2**self.bits - 1
        group = _GROUP if self.bits == 4 and dim % _GROUP == 0 else dim
        x = x.reshape(*x.shape[:-1], dim // group, group)
        # Rounded outwards, so that the codes span the values.
        least = x.min(axis=-1, keepdims=True)
        least = _rounded(least - jnp.abs(least) / 256)
        step = _rounded((x.max(axis=-1, keepdims=True) - least) * (1 + 1 / 256) / top)
        codes = jnp.round((x - least) / jnp.where(step > 0, step, 1)).clip(0, top)
        codes = codes.astype(jnp.uint8).reshape(*x.shape[:-2], dim)
        if self.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        scales = jnp.concatenate([step[..., 0], least[..., 0]], axis=-1).astype(jnp.bfloat16)
        return Codes(codes, lax.bitcast_convert_type(scales, jnp.uint16))

    def decode(self, stored: Codes) -> jax.Array:
        """Still rotated, and in fp32."""
        codes = stored.codes
        if self.bits == 4:
            # On CPU, any form that XLA fuses into the product is three times slower.
            pairs = codes.astype(jnp.uint16)
            pairs = lax.optimization_barrier((pairs | pairs << 4) & 0x0F0F)
            shape = *codes.shape[:-1], 2 * codes.shape[-1]
            codes = lax.bitcast_convert_type(pairs, jnp.uint8).reshape(shape)
        scales = lax.bitcast_convert_type(stored.scales, jnp.bfloat16).astype(jnp.float32)
        groups, dim = scales.shape[-1] // 2, codes.shape[-1]
        step, least = scales[..., :1], scales[..., groups : groups + 1]
        for i in range(1, groups):  # A reshape into groups would not be vectorised.
            is_later = jnp.arange(dim) >= i * dim // groups
            step = jnp.where(is_later, scales[..., i, None], step)
            least = jnp.where(is_later, scales[..., groups + i, None], least)
        return codes.astype(jnp.float32) * step + least

    def rotate(self, x: jax.Array) -> jax.Array:
        """It keeps dot products, and is its own inverse."""
        matrix = _hadamard(x.shape[-1])
        return jnp.matmul(x.astype(jnp.float32), matrix, precision=lax.Precision.HIGHEST)


Codec = Plain | Packed


def _rounded(x: jax.Array) -> jax.Array:
    """To bfloat16's precision, in a way that XLA may not simplify away."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


@functools.cache
def _hadamard(dim: int) -> np.ndarray:
    """In blocks of the largest power of two that divides `dim`."""
    size = dim & -dim
    parity = np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2
    return np.kron(np.eye(dim // size), (1.0 - 2.0 * parity) / math.sqrt(size)).astype(np.float32)


@jax.custom_jvp
def _constant(x: jax.Array) -> jax.Array:
    return x


@_constant.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    # JAX would take it for zero, without a word.
    raise TypeError(
        "a quantized cache, or a 16-bit one on CPU, cannot be differentiated: train with layer=None"
    )
