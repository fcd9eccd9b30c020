"""JAX's own attention kernels for GPU and TPU, for the calls that they can serve.

They take 16-bit keys and a causal mask. XLA cannot split a kernel between devices, so they are used
only where there is one.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv import masks
from jaxcache.kv.blockwise import Attention
from jaxcache.kv.codecs import Plain
from jaxcache.kv.steps import Step

_FEWEST_TOKENS = 512  # for fewer, a block of scores is small anyway
_PAGED = {"gpu": "paged_attention", "tpu": "paged_attention"}


def platform() -> str | None:
    return jax.default_backend() if jax.device_count() == 1 else None


def reads_pages(attention: Attention, keys: Any, values: Any) -> bool:
    """Whether `paged` can serve the call."""
    if attention.q.shape[1] != 1 or _kernel(attention, keys, values, **_PAGED) is None:
        return False
    # The GPU's kernel stores its sums before it divides them, and they can overflow fp16.
    return keys.dtype == jnp.bfloat16 and _is_power_of_two(keys.shape[2]) and keys.shape[2] >= 16


def paged(
    attention: Attention, keys: Any, values: Any, step: Step, otherwise: Callable[[], jax.Array]
) -> jax.Array:
    """One token's attention to its pages. The empty slots of its last page must hold no NaN."""
    kernel, page_size = _kernel(attention, keys, values, **_PAGED), keys.shape[2]

    def run() -> jax.Array:
        on_tpu, table = platform() == "tpu", step.page_tables
        count = max((256 if on_tpu else 64) // page_size, 1)  # pages in a block
        # The GPU's kernel cuts a table into 16 equal parts, whose length must be a power of two.
        unit = count if on_tpu else max(1 << (table.shape[1] - 1).bit_length(), 16 * count)
        table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % unit)))
        # A block's end is read and then masked. It must not be a page that may hold NaN.
        is_filled = jnp.arange(table.shape[1]) * page_size < step.lengths[:, None]
        table = jnp.maximum(jnp.where(is_filled, table, table[:, :1]), 0)
        q = (attention.q[:, 0] * attention.scale).astype(keys.dtype)
        lengths = step.lengths.clip(1, step.page_tables.shape[1] * page_size)
        out = kernel.paged_attention(
            *(q, keys, values, *((lengths, table) if on_tpu else (table, lengths))),
            pages_per_compute_block=count,
            attn_logits_soft_cap=attention.soft_cap,
        )
        return _where_real(step.positions, out[:, None].astype(jnp.float32))

    return lax.platform_dependent(cpu=otherwise, default=run)


def uncached(
    attention: Attention, k: Any, v: Any, otherwise: Callable[..., jax.Array], is_self: bool
) -> jax.Array:
    """Fused attention among the given tokens, which has its own derivative."""
    kernel = _kernel(attention, k, v, gpu="attention", tpu="flash_attention")
    batch, tokens, heads, dim = attention.q.shape
    if kernel is None or not is_self or attention.soft_cap is not None:
        return otherwise(attention, k, v)
    if not isinstance(tokens, int) or tokens < _FEWEST_TOKENS or tokens % 128:
        return otherwise(attention, k, v)

    def run(attention: Attention, k: jax.Array, v: jax.Array) -> jax.Array:
        ids = (attention.positions >= 0).astype(jnp.int32)
        q, k, v = (_where_real(attention.positions, x.astype(k.dtype)) for x in (attention.q, k, v))
        options = {"sm_scale": attention.scale, "causal": True}

        def one_of_each_group(q: jax.Array) -> jax.Array:
            if platform() != "tpu":
                return kernel.mha(q, k, v, ids, **options)
            by_head = (x.swapaxes(1, 2) for x in (q, k, v))
            segments = kernel.SegmentIds(ids, ids)
            return kernel.flash_attention(*by_head, None, segments, **options).swapaxes(1, 2)

        groups = jnp.moveaxis(q.reshape(batch, tokens, k.shape[2], -1, dim), 3, 0)
        out = jnp.moveaxis(lax.map(one_of_each_group, groups), 0, 3)
        return out.reshape(batch, tokens, heads, dim).astype(jnp.float32)

    def run_if_in_order(attention: Attention, k: jax.Array, v: jax.Array) -> jax.Array:
        """A kernel masks by column, which is the same as by position if positions only rise."""
        positions = attention.positions
        rises = (positions[:, 1:] > lax.cummax(positions, axis=1)[:, :-1]) | (positions[:, 1:] < 0)
        return lax.cond(rises.all(), run, jax.checkpoint(otherwise), attention, k, v)

    return lax.platform_dependent(
        attention, k, v, cpu=jax.checkpoint(otherwise), default=run_if_in_order
    )


def _kernel(attention: Attention, keys: Any, values: Any, **names: str) -> Any:
    """The module for this platform, if it has one that suits the call."""
    codec, name, dim = attention.codec, platform(), attention.q.shape[-1]
    if name not in names or attention.mask != masks.causal or attention.is_latent:
        return None
    if codec != Plain(codec.dtype) or codec.dtype.itemsize != 2 or keys.shape != values.shape:
        return None
    if name == "tpu" and (dim % 128 or codec.dtype != jnp.bfloat16):
        return None
    if name == "gpu" and not (_is_power_of_two(dim) and 16 <= dim <= 128):
        return None
    return _imported(f"jax.experimental.pallas.ops.{name}.{names[name]}")


@functools.cache
def _imported(module: str) -> Any:
    try:  # jax 0.11.2 deprecates those for GPU, and a caller can do nothing about that.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return importlib.import_module(module)
    except ModuleNotFoundError:  # jax 0.12.2 has none for GPU
        return None


def _where_real(positions: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(positions[:, :, None, None] >= 0, x, 0)


def _is_power_of_two(count: int) -> bool:
    return count & (count - 1) == 0
