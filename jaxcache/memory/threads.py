"""Threads that read arrays."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")


def reader_pool() -> ThreadPoolExecutor:
    """Enough threads to keep an SSD's queue full. They end when the pool is dropped."""
    return ThreadPoolExecutor(
        min(max(os.cpu_count() or 1, 2), 8), thread_name_prefix="jaxcache-read"
    )


def with_current_settings(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, made to place and type arrays as this thread does: JAX's settings are per thread."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(x64), jax.default_device(device):
            return fn(*args, **kwargs)

    return call
