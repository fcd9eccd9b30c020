"""How the elements of one torch tensor are arranged in a Flax array. The layer's type decides."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from interop.weights.leaves import Slot
from interop.weights.sources import Layout
from interop.weights.spellings import Spellings
from jaxcache import Stored
from jaxcache.memory import views

Shape = tuple[int, ...]


class Arrangement(NamedTuple):
    """Flax's array is torch's, reshaped to `split`, flipped, transposed and reshaped again."""

    torch_shape: Shape
    flax_shape: Shape
    split: Shape
    axes: Shape
    flips: Shape = ()
    is_matrix: bool = False  # [out, in], as a Linear's

    def to_flax(self, x: Stored) -> Stored:
        x = views.reshaped(x, self.split)
        x = views.flipped(x, self.flips) if self.flips else x
        return views.reshaped(views.transposed(x, self.axes) if self.axes else x, self.flax_shape)

    def to_torch(self, x: Stored) -> Stored:
        if self.axes:
            x = views.reshaped(x, tuple(self.split[axis] for axis in self.axes))
            x = views.transposed(x, np.argsort(self.axes).tolist())
        return views.reshaped(views.flipped(x, self.flips) if self.flips else x, self.torch_shape)

    def accepts(self, shape: Shape) -> bool:
        """Axes of length one may differ where that leaves no doubt, as for a 1×1 convolution."""
        size = math.prod(shape)
        if shape == self.torch_shape or size != math.prod(self.torch_shape):
            return shape == self.torch_shape
        if self.axes:
            return self.is_matrix and shape[:2] == self.torch_shape
        return size in (1, *shape) and size in (1, *self.split)  # both are vectors


class UnknownLayout(Exception):
    pass


def arrangement_of(
    slot: Slot, stacked: int, layout: Layout | None, source: Shape | None, spellings: Spellings
) -> Arrangement:
    """For one layer of `slot`, whose first `stacked` axes count layers."""
    shape = tuple(slot.value.shape[stacked:])
    if slot in spellings.normed:
        kernel, axes = spellings.normed[slot]
        sizes = kernel.value.shape[stacked:]
        kept = np.atleast_1d(axes).astype(int) % len(sizes)
        ones = tuple(size if axis in kept else 1 for axis, size in enumerate(sizes))
        found = _of_kernel(kernel, ones, layout, None, spellings)
        return found._replace(flax_shape=shape, is_matrix=False)
    if slot.key == "kernel" and len(shape) > 1 and not isinstance(layout, tuple):
        return _of_kernel(slot, shape, layout, source, spellings)
    if len(shape) == 1 and source and len(source) > 1 and math.prod(source) == shape[0]:
        # A norm over several axes, whose weights Flax keeps flat.
        if isinstance(layout, tuple) and len(layout) == len(source):
            return Arrangement(source, shape, source, layout)
        if "scale" in spellings.layers[slot.layer]:
            return Arrangement(source, shape, source, ())
    if isinstance(layout, tuple) and len(layout) == len(shape):
        return _permuted(shape, layout)
    if isinstance(layout, tuple) and slot.key == "kernel":
        raise UnknownLayout(f"it has {len(shape)} axes, and its layout orders {len(layout)}")
    if slot.key == "negative_slope" and not shape:
        return Arrangement((1,), shape, shape, ())
    return _as_is(shape, slot.key == "bias" and _is_general(slot, stacked, spellings))


def _is_general(bias: Slot, stacked: int, spellings: Spellings) -> bool:
    """Whether a bias has several axes, as for heads, where torch's has one."""
    if bias.value.ndim - stacked < 2 or "kernel" not in spellings.layers[bias.layer]:
        return False
    if isinstance(bias.module, nnx.LinearGeneral):
        return bias.value.ndim - stacked == len(bias.module.out_features)
    return not isinstance(bias.module, nnx.Linear | nnx.Conv | nnx.ConvTranspose)


def _of_kernel(
    slot: Slot, shape: Shape, layout: Layout | None, source: Shape | None, spellings: Spellings
) -> Arrangement:
    module, channels = slot.module, getattr(layout, "channels", 0)
    is_linear = isinstance(module, nnx.Linear | nnx.LinearGeneral) or len(shape) == 2
    if is_linear and layout == "conv_transpose":
        raise UnknownLayout("it is a matrix, and torch's is a transposed convolution's")
    if isinstance(module, nnx.Linear):
        return _matrix(shape, 1, 1, channels)
    if isinstance(module, nnx.LinearGeneral):
        return _matrix(shape, len(module.in_features), len(module.out_features), channels)
    if isinstance(module, nnx.Conv):
        # Only a transposed convolution spreads out its input.
        is_transposed = layout == "conv_transpose" or (
            layout != "conv" and bool(np.max(module.input_dilation or 1) > 1)
        )
        return _conv(shape, len(module.kernel_size), module.feature_group_count * is_transposed)
    if isinstance(module, nnx.ConvTranspose):
        if layout == "conv" and not module.transpose_kernel:
            raise UnknownLayout("it is a ConvTranspose's, and torch's is a plain convolution's")
        return _conv(shape, len(module.kernel_size), int(not module.transpose_kernel))
    if isinstance(module, nnx.Einsum):
        raise UnknownLayout("an Einsum's axes can be in any order: give that in layouts")
    if inputs := _input_axes(slot, shape, layout, source, spellings):
        return _matrix(shape, inputs, len(shape) - inputs, channels)
    is_named_so = layout is None and slot.layer.rpartition(".")[2].startswith("ConvTranspose_")
    if layout != "conv_transpose" and not is_named_so:
        return _conv(shape, len(shape) - 2, 0)
    # linen's variables do not say if transpose_kernel is set, but the shape may.
    flipped, plain = _conv(shape, len(shape) - 2, 1), _conv(shape, len(shape) - 2, 0)
    return plain if source == plain.torch_shape != flipped.torch_shape else flipped


def _input_axes(
    slot: Slot, shape: Shape, layout: Layout | None, source: Shape | None, spellings: Spellings
) -> int:
    """Of a kernel whose layer has no type: how many axes are the input's, or 0 if it convolves."""
    if len(shape) == 2:
        return 1
    if slot.layer in spellings.attention:
        return len(shape) - 1 if slot.layer.rpartition(".")[2] == "out" else 1
    bias = spellings.layers[slot.layer].get("bias")
    outputs = bias.value.ndim - slot.value.ndim + len(shape) if bias else 0
    is_matrix = len(source) == 2 if source else layout in ("linear", "conv1d") or outputs > 1
    if not is_matrix:
        return 0
    if outputs:
        return len(shape) - outputs
    if source is None:
        raise UnknownLayout("nothing shows which of its axes are the input's: give like=")
    width = source[0] if layout == "conv1d" else source[1]
    return next((i for i in range(1, len(shape)) if math.prod(shape[:i]) == width), 1)


@functools.lru_cache(1024)
def _as_is(shape: Shape, is_flat: bool) -> Arrangement:
    return Arrangement((math.prod(shape),) if is_flat else shape, shape, shape, ())


def _permuted(shape: Shape, axes: Shape) -> Arrangement:
    source = tuple(shape[axis] for axis in np.argsort(axes))
    return Arrangement(source, shape, source, axes)


@functools.lru_cache(1024)
def _matrix(shape: Shape, inputs: int, outputs: int, channels: int) -> Arrangement:
    """torch's is [out, in], and Flax's [in..., out...]."""
    batch, ins, outs = _cut(shape, inputs, outputs)
    torch_shape, order = (math.prod(outs), math.prod(ins)), list(range(len(ins)))
    if channels:
        if channels < 0 or torch_shape[1] % channels:
            raise UnknownLayout(f"its {torch_shape[1]} inputs are not {channels} channels")
        ins, order = (channels, torch_shape[1] // channels), [1, 0]
    axes = (*(len(outs) + axis for axis in order), *range(len(outs)))
    return _batched(batch, Arrangement(torch_shape, shape, (*outs, *ins), axes, is_matrix=True))


@functools.lru_cache(1024)
def _conv(shape: Shape, dimensions: int, transposed_groups: int) -> Arrangement:
    """Flax's is [window..., in, out], with `in` that of one group.

    torch's is [out, in, window...] or, if transposed, [groups × in, out / groups, window...] with
    the window reversed.
    """
    batch, window, (inputs, outputs) = _cut(shape, dimensions, 2)
    if not (groups := transposed_groups):
        split = (outputs, inputs, *window)
        return _batched(batch, Arrangement(split, shape, split, (*range(2, len(split)), 1, 0)))
    split, spatial = (groups, inputs, outputs // groups, *window), range(3, 3 + dimensions)
    torch_shape = (groups * inputs, outputs // groups, *window)
    found = Arrangement(torch_shape, shape, split, (*spatial, 1, 0, 2), tuple(spatial))
    return _batched(batch, found)


def _cut(shape: Shape, middle: int, last: int) -> tuple[Shape, Shape, Any]:
    if (first := len(shape) - middle - last) < 0:
        raise UnknownLayout("it is one layer's, and a rule stacks several")
    return shape[:first], shape[first:-last], shape[-last:]


def _batched(batch: Shape, x: Arrangement) -> Arrangement:
    if not (count := len(batch)):
        return x
    axes = (*range(count), *(count + axis for axis in x.axes))
    flips = tuple(count + axis for axis in x.flips)
    return Arrangement(batch + x.torch_shape, x.flax_shape, batch + x.split, axes, flips)
