"""torch's weight norm keeps a magnitude `g` and a direction `v`. A plain Flax layer has neither."""

import numpy as np

from interop.arrays import stored_view
from jaxcache import Stored
from jaxcache.memory import views


def folded(g: Stored, v: Stored) -> Stored:
    """The weight, `g * v / |v|`, unread. Finding the norm reads `v` once."""
    norm = _norm(v, g.shape)
    scale = stored_view(g.read().astype(norm.dtype).reshape(norm.shape) / norm, g.name)
    return views.elementwise(np.multiply, views.broadcast(scale, v.shape), v.astype(norm.dtype))


def magnitude(weight: Stored, shape: tuple[int, ...]) -> Stored:
    """The `g` that, with `weight` as `v`, gives `weight` again."""
    return stored_view(_norm(weight, shape).reshape(shape), weight.name).astype(weight.dtype)


def _norm(v: Stored, shape: tuple[int, ...]) -> np.ndarray:
    """Over the axes that `shape` has only one of, or all."""
    axes = tuple(axis for axis in range(v.ndim) if not shape or shape[axis] == 1)
    values = v.astype(np.promote_types(v.dtype, np.float32)).read()
    squares = np.square(values, out=values).sum(axes, keepdims=True, dtype=float)
    return np.sqrt(squares).astype(values.dtype)
