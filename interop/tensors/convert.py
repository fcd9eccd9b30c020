"""Nested values from torch to JAX and back."""

import dataclasses
import types
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import torch

from interop.arrays import float_dtype
from interop.tensors.dtypes import is_narrow, numpy_dtype, torch_dtype
from interop.tensors.framework import CPU, TORCH, copyable, layout_of
from jaxcache.memory import jax_arrays
from jaxcache.memory.buffers import ALIGNMENT, cast_into
from jaxcache.memory.moves import fetch
from jaxcache.memory.regions import first_aliases, is_strided, view_of
from jaxcache.memory.stored import Origin, Stored
from jaxcache.memory.tiers import a_device, is_host
from jaxcache.memory.transfers import load
from jaxcache.memory.values import movable
from jaxcache.memory.walk import flatten

_GPU_ALIGNMENT = 16  # XLA refuses an argument with less, but only when it runs


def to_jax(value: Any, dtype: Any = None, copy: bool = True) -> Any:
    """`value` with each array a JAX array on the same device, and tied tensors one array.

    Args:
        dtype: Casts the floating-point arrays. A value that does not fit raises.
        copy: If false, each result shares the memory and layout of its source, or this raises.

    With x64 off, int64 narrows if every value fits, and float64 needs a `dtype`.

    >>> to_jax({"w": torch.ones(2, dtype=torch.bfloat16), "ids": torch.arange(2)})
    {'w': Array([1, 1], dtype=bfloat16), 'ids': Array([0, 1], dtype=int32)}
    """
    wanted = _float_dtype(dtype)
    arrays, structure = movable(value)
    leaders, results, unread = first_aliases(arrays), {}, {}
    for i in dict.fromkeys(leaders):
        array, name = arrays[i], structure.name(i)
        source = array.dtype if isinstance(array, jax.Array) else view_of(array).dtype
        target = _jax_dtype(source, wanted, name)
        with jax.default_device(_home(array)):
            if not copy:
                results[i] = _shared_with_jax(array, source, target, name)
            elif isinstance(array, jax.Array) and target == source:
                results[i] = jax_arrays.duplicate(array)
            elif isinstance(array, jax.Array):
                cast = dataclasses.replace(jax_arrays.read_out(array).astype(target), name=name)
                results[i] = load([cast], [array.sharding if array.committed else None])[0]
            elif isinstance(array, torch.Tensor) and _is_for_torch(array, source, target):
                results[i] = _from_tensor(_converted(array, target, name))
            else:
                unread[i] = dataclasses.replace(view_of(array), dtype=target, name=name)
    with jax.default_device(_home(None)):
        shardings = [stored.origin.sharding for stored in unread.values()]
        results.update(zip(unread, load(list(unread.values()), shardings), strict=True))
    return structure.build([results[leader] for leader in leaders])


def to_torch(value: Any, like: Any = None, copy: bool = True) -> Any:
    """`value` with each array a tensor on the same device. One on several devices comes to the CPU.

    Args:
        like: Tensors at the same paths, whose dtypes, strides and devices the results take. It may
            leave some out, and they may be meta tensors. A value that does not fit raises.
        copy: If false, each result shares the memory of its source, or this raises.

    >>> weight = torch.ones(2, 3).T
    >>> to_torch(to_jax(weight), like=weight).stride()
    (1, 3)
    """
    arrays, structure = movable(value)
    patterns, pattern_structure = flatten(like, check=False)
    # A tied array has several paths, on either side.
    likes = {structure.find(path): j for j, path in enumerate(pattern_structure.paths)}
    results, matched = [], False
    for i, array in enumerate(arrays):
        name = structure.name(i)
        borrowed, is_own = _as_tensor(array, name, copy)
        tensor, found = borrowed, pattern_structure.find(structure.paths[i])
        if (found := likes.get(i) if found is None else found) is not None:
            tensor, matched = _like(borrowed, patterns[found], name), True
            if tensor.data_ptr() != borrowed.data_ptr():
                _refuse_unless(copy, name, "it must change to match `like`")
                is_own = True
        results.append(tensor if is_own or not copy else TORCH.compact(tensor))
        if copy and borrowed.is_cuda:  # JAX may reuse the memory as soon as it is let go of.
            torch.cuda.current_stream(borrowed.device).synchronize()
    if like is not None and arrays and not matched:
        raise ValueError(f"`like` has no tensor at {structure.name(0)}, nor at any other path")
    return structure.build(results)


def _home(array: Any) -> Any:
    """The device for an uncommitted result, which a function on another device can then take."""
    if isinstance(array, jax.Array):
        return a_device(array.sharding)
    return jax.local_devices(backend="cpu" if _jax_has("cpu") else None)[0]


def _jax_has(platform: str) -> bool:
    return platform in jax.extend.backend.backends()


def _float_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    result = float_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(result) != result:
        raise ValueError(f"dtype={dtype} needs jax_enable_x64")
    return result


def _jax_dtype(source: Any, wanted: np.dtype | None, name: str) -> Any:
    if not isinstance(source, np.dtype):  # a PRNG key
        return source
    # jax 0.12.1 names complex32, and cannot make an array of it.
    if not (jnp.issubdtype(source, jnp.number) or source.kind == "b") or source.name == "complex32":
        raise TypeError(f"{name} has dtype {(source.names or [source])[0]}, which JAX has not")
    if wanted is not None and jnp.issubdtype(source, jnp.floating):
        return wanted
    target = jax.dtypes.canonicalize_dtype(source.newbyteorder("="))
    if target.itemsize < source.itemsize and jnp.issubdtype(source, jnp.inexact):
        advice = "give dtype=" if jnp.issubdtype(source, jnp.floating) else "cast it"
        raise TypeError(f"{name} is {source}, which JAX would round: {advice}, or turn on x64")
    return target


def _is_for_torch(tensor: torch.Tensor, source: np.dtype, target: np.dtype) -> bool:
    """Whether torch should make the copy. A plain one on the CPU is faster in fresh huge pages."""
    if torch_dtype(target) is None:
        return False
    if tensor.is_cuda:
        return _jax_has("cuda")
    return tensor.is_cpu and (target != source or not tensor.is_contiguous())


def _converted(tensor: torch.Tensor, dtype: np.dtype, name: str) -> torch.Tensor:
    result = torch.empty(tensor.shape, dtype=torch_dtype(dtype), device=tensor.device)
    return _assign(result, tensor.detach(), name)


def _assign(target: torch.Tensor, source: torch.Tensor, name: str) -> torch.Tensor:
    """`target.copy_(source)`, which would saturate or wrap, by the rules of `cast_into`."""
    if source.dtype == target.dtype:
        copyable(target).copy_(copyable(source))
        return target
    old, new = numpy_dtype(source.dtype), numpy_dtype(target.dtype)
    if source.numel() and not np.can_cast(old, new):
        if source.dtype in _COMPARABLE and source.is_floating_point() == target.is_floating_point():
            # The two extremes stand for all, unless one is an infinity or a NaN.
            extremes = torch.stack(torch.aminmax(source))
            suspects = extremes if extremes.isfinite().all() else source
        else:
            suspects = source
        values = TORCH.describe(suspects).read()
        cast_into(np.empty(values.shape, new), values, name)
    return target.copy_(source)


_COMPARABLE = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64


def _from_tensor(tensor: torch.Tensor) -> jax.Array:
    """A new, row-major tensor as a JAX array."""
    if is_narrow(dtype := numpy_dtype(tensor.dtype)):
        return _from_tensor(tensor.view(torch.int8)).astype(dtype)
    if tensor.is_cuda:  # In torch's memory it could be reused before JAX's work on it is done.
        return jax_arrays.duplicate(_by_dlpack(tensor))
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    return jax.device_put(data.view(dtype).reshape(tensor.shape))


def _shared_with_jax(array: Any, source: Any, target: Any, name: str) -> jax.Array:
    _refuse_unless(source == target, name, f"it must be cast from {source} to {target}")
    if isinstance(array, jax.Array):
        return array
    _refuse_unless(not isinstance(array, Stored), name, "it is offloaded")
    _refuse_unless(not is_narrow(source), name, f"JAX packs {source}")
    if isinstance(array, np.ndarray):
        result = jax.device_put(array)
        is_shared = not array.size or result.unsafe_buffer_pointer() == array.ctypes.data
        _refuse_unless(is_shared, name, f"it is not row-major and aligned to {ALIGNMENT} bytes")
        return result
    _refuse_unless(not (array.is_conj() or array.is_neg()), name, "torch negates it as it reads")
    _refuse_unless(layout_of(array).is_dense, name, "it is expanded or has gaps")
    alignment = ALIGNMENT if array.is_cpu else _GPU_ALIGNMENT
    _refuse_unless(
        array.data_ptr() % alignment == 0, name, f"it is not aligned to {alignment} bytes"
    )
    _refuse_unless(_jax_has(array.device.type), name, f"JAX has no {array.device.type} backend")
    return _by_dlpack(array.detach())


def _by_dlpack(tensor: torch.Tensor) -> jax.Array:
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):  # torch exports from its current device only
            return jax.dlpack.from_dlpack(tensor)
    # torch calls pinned memory a GPU's, and JAX could not compute on the result.
    on_cpu = types.SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=lambda: (1, 0))
    return jax.dlpack.from_dlpack(on_cpu)


def _as_tensor(array: Any, name: str, copy: bool) -> tuple[torch.Tensor, bool]:
    """`array` as a tensor, and whether that has memory of its own."""
    if isinstance(array, torch.Tensor):
        return array.detach(), False
    if isinstance(array, jax.Array) and isinstance(array.dtype, np.dtype):
        sharding, platform = array.sharding, a_device(array.sharding).platform
        is_reachable = platform == "cpu" or (platform == "gpu" and torch.cuda.is_available())
        if (
            is_reachable
            and sharding.num_devices == 1
            and not (platform == "gpu" and is_host(sharding))
            and torch_dtype(array.dtype) is not None
        ):
            if is_narrow(array.dtype):
                _refuse_unless(copy, name, f"JAX packs {array.dtype}")
                array = jax.device_put(array, array.sharding)  # or the cast may run elsewhere
                return torch.from_dlpack(array.astype(jnp.int8)).view(
                    torch_dtype(array.dtype)
                ), True
            return torch.from_dlpack(array), False
    elif not copy and isinstance(array, np.ndarray) and _torch_can_view(array):
        return torch.from_numpy(array), False
    _refuse_unless(copy, name, "DLPack cannot describe it where it lies")
    is_torch = is_strided(array) and view_of(array).origin.framework is TORCH
    return fetch([array], None if is_torch else Origin(TORCH, CPU), lambda _: name)[0], True


def _torch_can_view(array: np.ndarray) -> bool:
    is_standard = array.dtype.isbuiltin == 1 and torch_dtype(array.dtype) is not None
    return is_standard and array.flags.writeable and min(array.strides, default=0) >= 0


def _like(tensor: torch.Tensor, pattern: Any, name: str) -> torch.Tensor:
    if not isinstance(pattern, torch.Tensor):
        raise TypeError(f"`like` has a {type(pattern).__name__} for {name}, not a tensor")
    if pattern.shape != tensor.shape:
        raise ValueError(f"{name} is {tuple(tensor.shape)}, and its like is {tuple(pattern.shape)}")
    device, layout = tensor.device if pattern.is_meta else pattern.device, layout_of(pattern)
    # Overlapping elements cannot hold different values.
    strides = (
        pattern.stride() if layout.is_dense else torch.empty_like(pattern, device="meta").stride()
    )
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if (tensor.dtype, tensor.device) == (pattern.dtype, device) and all(
        size <= 1 or have == want for size, have, want in steps
    ):
        return tensor.as_strided(tensor.shape, strides) if tensor.numel() else tensor
    result = torch.empty_strided(tensor.shape, strides, dtype=pattern.dtype, device=device)
    return _assign(result, tensor, name)


def _refuse_unless(condition: bool, name: str, reason: str) -> None:
    if not condition:
        raise ValueError(f"{name} cannot share its memory, because {reason}: give copy=True")
