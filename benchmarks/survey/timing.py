"""A row of the survey: later calls, and the first."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import Result, ms, race


def first_call(fn: Callable[[], object]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - started


def beside(work: str, ours: Callable[[], object], name: str, peer: Callable[[], object]) -> Result:
    firsts = first_call(ours), first_call(peer)
    later = race(1 if min(firsts) > 1.5 else 3, jax.block_until_ready, ours=ours, peer=peer)
    own, other = (f"{ms(a)}; first {ms(b)}" for a, b in zip(later, firsts, strict=True))
    return Result(work, own, f"{other} ({name})", later[1] / later[0])


def random(*shape: int, dtype: object = np.float32) -> jax.Array:
    """Values repeat with a long period, as drawing them all would take most of the survey."""
    values = np.random.default_rng(shape).standard_normal(65_521, np.float32) / 32
    return jnp.array(np.resize(values.astype(dtype), shape))


def looping(step: Callable[[object], object], state: object) -> Callable[[], object]:
    """For a step that takes its last result."""

    def advance() -> object:
        nonlocal state
        state = step(state)
        return state

    return advance
