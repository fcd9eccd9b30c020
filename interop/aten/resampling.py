"""Interpolation, one axis at a time. The places are worked out in fp32, as torch's are."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch._prims_common import is_contiguous_for_memory_format_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

from interop.aten.registry import Context, lowers


def _steps(x: Array, sizes: Any, factors: Any) -> list[tuple[int, int, np.float32]]:
    """For each axis, its new length, and how far the source moves for each new element."""
    lengths = x.shape[2:]
    if factors is None:
        return [
            (2 + i, n, np.float32(old) / np.float32(n))
            for i, (old, n) in enumerate(zip(lengths, sizes, strict=True))
        ]
    return [
        (2 + i, int(old * f), np.float32(1 / f))
        for i, (old, f) in enumerate(zip(lengths, factors, strict=True))
    ]


def _ignores_factors(like: Any, counts: list[int]) -> bool:
    """Whether torch's CPU kernel would be the one that looks for an equal or a doubled length."""
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(len(counts))
    is_small = len(counts) == 2 and sum(counts) <= 128
    return is_small or (
        layout is not None
        and statically_known_true(like.shape[1] > 3)
        and is_contiguous_for_memory_format_or_false(like, memory_format=layout)
    )


def nearest(shift: float, x: Array, sizes: Any, factors: Any, *, context: Context) -> Array:
    steps = _steps(x, sizes, factors)
    is_rounded = not shift and _ignores_factors(context.operands[0], [n for _, n, _ in steps])
    for dim, count, step in steps:
        length = x.shape[dim]
        if is_rounded and count in (length, 2 * length):
            step = np.float32(length / count)
        places = (
            ((np.arange(count, dtype=np.float32) + np.float32(shift)) * step)
            .astype(int)
            .clip(0, length - 1)
        )
        if count % length == 0 and (places == np.arange(count) // (count // length)).all():
            x = jnp.repeat(x, count // length, dim)
        else:
            x = jnp.take(x, places, dim, mode="clip")
    return x


@lowers("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", 1)
def linear(x: Array, sizes: Any, aligns_corners: bool, factors: Any, *, context: Context) -> Array:
    for dim, count, step in _steps(x, sizes, factors):
        last, numbers = x.shape[dim] - 1, np.arange(count, dtype=np.float32)
        if count == last + 1:
            continue
        if aligns_corners:
            places = numbers * np.float32(last / max(count - 1, 1))
        else:
            places = ((numbers + 0.5) * step - 0.5).clip(0, last)
        before = places.astype(int).clip(0, last)
        share = (places - before).astype(np.float32).reshape(-1, *[1] * (x.ndim - dim - 1))
        low, high = (
            jnp.take(x, i, dim, mode="clip") for i in (before, np.minimum(before + 1, last))
        )
        x = low * (1 - share) + high * share
    return x if jnp.issubdtype(context.dtype, jnp.floating) else jnp.round(x)


for _count in 1, 2, 3:
    lowers(f"upsample_nearest{_count}d.vec")(functools.partial(nearest, 0.0))
    lowers(f"_upsample_nearest_exact{_count}d.vec")(functools.partial(nearest, 0.5))
