"""Operators on each element. Where a function has a corner, its gradient there is torch's."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from interop.aten.registry import lowers

_SAME_NAME = """acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log log10 log1p
    log2 reciprocal sin sinh sqrt tan tanh trunc"""
_UNARY: dict[str, Any] = {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.gammaln,
    "neg": jnp.negative,
    "relu": jax.nn.relu,
    "round": jnp.round,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "bitwise_not": jnp.invert,
}
_BINARY: dict[str, Any] = {
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "mul.Tensor mul.Scalar": jnp.multiply,
    "div.Tensor div.Scalar": jnp.true_divide,
    "fmod.Tensor fmod.Scalar": jnp.fmod,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": jnp.remainder,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Scalar": operator.lshift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": operator.rshift,
    "__rshift__.Scalar": operator.rshift,
    **{
        f"bitwise_{x}.Tensor bitwise_{x}.Scalar": getattr(jnp, f"bitwise_{x}")
        for x in ("and", "or", "xor")
    },
}
_COMPARISONS = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
_AS_THEY_ARE: dict[str, Any] = {
    **{name: getattr(jnp, name) for name in ("isinf", "isnan", "real", "imag")},
    **{f"logical_{x}": getattr(jnp, f"logical_{x}") for x in ("and", "or", "xor", "not")},
    "_conj": jnp.conj,
    "complex": lambda *parts: lax.complex(*jnp.broadcast_arrays(*parts)),
    "polar": lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], axis=-1),
}

for _table, _casts in (_UNARY, 1), (_BINARY, 2), (_AS_THEY_ARE, 0):
    for _names, _fn in _table.items():
        lowers(_names, _casts)(_fn)
for _name, _fn in _COMPARISONS.items():
    lowers(f"{_name}.Tensor {_name}.Scalar", 2, compares=True)(_fn)


@lowers("add.Tensor", 2)
def add(x: Array, y: Array, *, alpha: Any) -> Array:
    return x + (y if alpha == 1 else y * jnp.asarray(alpha, y.dtype))


@lowers("sub.Tensor", 2)
def sub(x: Array, y: Array, *, alpha: Any) -> Array:
    return x - (y if alpha == 1 else y * jnp.asarray(alpha, y.dtype))


lowers("add.Scalar", 2)(lambda x, y, alpha: add(x, y, alpha=alpha))
lowers("sub.Scalar", 2)(lambda x, y, alpha: sub(x, y, alpha=alpha))


@lowers("div.Tensor_mode div.Scalar_mode", 2)
def divide(x: Array, y: Array, *, rounding_mode: str | None) -> Array:
    if rounding_mode is None:
        return x / y
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x // y if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(x, y))
    floor = jnp.where(y == 0, x / y, x // y)
    return lax.stop_gradient(floor if rounding_mode == "floor" else jnp.trunc(x / y))


@lowers("pow.Tensor_Scalar", 1)
def power_of_number(x: Array, exponent: Any) -> Array:
    is_whole = not isinstance(exponent, Array | complex) and float(exponent).is_integer()
    return x ** int(exponent) if is_whole else x**exponent


@lowers("pow.Tensor_Tensor pow.Scalar", 2)
def power(x: Array, y: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.signedinteger):
        return jnp.where((x == 0) & (y == 0), 1, x) ** y
    return jnp.where((y < 0) & (abs(x) != 1), 0, x ** abs(y))


@lowers("abs")
def absolute(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.abs(x))


@lowers("sign")
def sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, 0))


@lowers("clamp clamp.Tensor", 3)
def clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else jnp.where((x < low) | jnp.isnan(low), low, x)
    return x if high is None else jnp.where((x > high) | jnp.isnan(high), high, x)


@lowers("hardtanh", 3)
def hardtanh(x: Array, low: Array, high: Array) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@lowers("leaky_relu", 1)
def leaky_relu(x: Array, slope: float) -> Array:
    return jnp.where(x > 0, x, x * slope)


@lowers("elu", 1)
def elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@lowers("gelu", 1)
def gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return x * (1 + special.erf(x * math.sqrt(0.5))) / 2


@lowers("where.self")
def where(condition: Array, x: Array, y: Array, *, context: Any) -> Array:
    return jnp.where(condition, x.astype(context.dtype), y.astype(context.dtype))
