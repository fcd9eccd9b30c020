"""Operators that reduce, scan, sort or transform along axes. A scalar counts as having one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from interop.aten.registry import lowers


def axes_of(x: Array, dims: Any) -> Any:
    """No axes means all."""
    if not x.ndim or dims is None or dims == []:
        return None
    return dims if isinstance(dims, int) else tuple(dims)


def _reducing(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dims=None, keep=False: fn(x, axes_of(x, dims), keepdims=keep)


for _names, _reduce, _casts in (
    ("sum.dim_IntList", jnp.sum, 1),
    ("mean mean.dim", jnp.mean, 1),
    ("prod prod.dim_int", jnp.prod, 1),
    ("amax max", jnp.max, 0),
    ("amin min", jnp.min, 0),
    ("argmax", jnp.argmax, 0),
    ("argmin", jnp.argmin, 0),
    ("any any.dim", jnp.any, 0),
):
    lowers(_names, _casts)(_reducing(_reduce))


@lowers("any.dims")
def any_along(x: Array, dims: Any, keep: bool) -> Array:
    return x != 0 if dims == [] else jnp.any(x, axes_of(x, dims), keepdims=keep)


@lowers("var.correction", 1)
def variance(x: Array, dims: Any, *, correction: Any, keepdim: bool) -> Array:
    axes = axes_of(x, dims)
    total = jnp.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
    return total / max(x.size // max(total.size, 1) - (1 if correction is None else correction), 0)


lowers("var.dim", 1)(
    lambda x, dims, unbiased, keep: variance(x, dims, correction=int(unbiased), keepdim=keep)
)


def _along_one_axis(fn: Callable[..., Any]) -> Callable[..., Any]:
    def lowering(x: Array, dim: int, *rest: Any) -> Any:
        result = fn(jnp.atleast_1d(x), dim % max(x.ndim, 1), *rest)
        return result if x.ndim else jax.tree.map(lambda part: part.reshape(()), result)

    return lowering


def _extreme(find: Callable[..., Array]) -> Callable[..., Any]:
    def with_index(x: Array, dim: int, keep: bool) -> Any:
        index = find(x, dim, keepdims=True)
        return [
            part if keep else part.squeeze(dim)
            for part in (jnp.take_along_axis(x, index, dim), index)
        ]

    return _along_one_axis(with_index)


def _sorted(x: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    order = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(x: Array, dim: int, count: int, largest: bool) -> Any:
    if not largest:
        return [lax.slice_in_dim(part, 0, count, axis=dim) for part in _sorted(x, dim, False)]
    return [jnp.moveaxis(part, -1, dim) for part in lax.top_k(jnp.moveaxis(x, dim, -1), count)]


lowers("max.dim")(_extreme(jnp.argmax))
lowers("min.dim")(_extreme(jnp.argmin))
lowers("cumsum", 1)(_along_one_axis(jnp.cumsum))
lowers("cumprod", 1)(_along_one_axis(jnp.cumprod))
lowers("sort")(_along_one_axis(_sorted))
lowers("sort.stable")(lambda x, *, dim, descending: _along_one_axis(_sorted)(x, dim, descending))
lowers("topk")(lambda x, count, dim, largest, _: _along_one_axis(_top)(x, dim, count, largest))
lowers("_softmax", 1)(_along_one_axis(lambda x, dim, _: jax.nn.softmax(x, dim)))
lowers("_log_softmax", 1)(_along_one_axis(lambda x, dim, _: jax.nn.log_softmax(x, dim)))


@lowers("linalg_vector_norm", 1)
def vector_norm(x: Array, order: float, dims: Any, keep: bool) -> Array:
    """Its gradient at zero is zero."""
    sizes, options = jnp.where(x == 0, 0, abs(x)), {"axis": axes_of(x, dims), "keepdims": keep}
    if order in (0, float("inf"), -float("inf")):
        return (
            (x != 0).sum(**options)
            if order == 0
            else (jnp.max if order > 0 else jnp.min)(sizes, **options)
        )
    powers = jnp.where(x == 0, 0.0 if order > 0 else jnp.inf, jnp.where(x == 0, 1, sizes) ** order)
    total = powers.sum(**options)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


@lowers("_cdist_forward")
def distances(x: Array, y: Array, order: float, _: Any) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], order, [-1], False)


@lowers("_pdist_forward")
def pairwise_distances(x: Array, order: float) -> Array:
    first, second = jnp.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], order, [-1], False)


# torch says what to divide by, and NumPy which direction does the dividing.
_FORWARD_NORMS = ("backward", "ortho", "forward")


@lowers("_fft_r2c")
def real_fft(x: Array, dims: list[int], scaling: int, is_one_sided: bool) -> Array:
    return (jnp.fft.rfftn if is_one_sided else jnp.fft.fftn)(
        x, axes=dims, norm=_FORWARD_NORMS[scaling]
    )


@lowers("_fft_c2c")
def complex_fft(x: Array, dims: list[int], scaling: int, is_forward: bool) -> Array:
    norm = _FORWARD_NORMS[scaling if is_forward else 2 - scaling]
    return (jnp.fft.fftn if is_forward else jnp.fft.ifftn)(x, axes=dims, norm=norm)


@lowers("_fft_c2r")
def inverse_real_fft(x: Array, dims: list[int], scaling: int, length: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), length]
    return jnp.fft.irfftn(x, sizes, dims, _FORWARD_NORMS[2 - scaling])
