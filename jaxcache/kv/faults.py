"""What can go wrong in a row of a cache. Under jit nothing can be raised, so a layer records it."""

import enum

import jax
import jax.numpy as jnp


class CacheError(ValueError):
    """A cache was asked to hold, or to give back, more than it can."""


class Fault(enum.IntEnum):
    NONE = 0
    OVERFLOW = enum.auto()
    NO_PAGE = enum.auto()
    EVICTED = enum.auto()
    ROLLBACK = enum.auto()
    OUT_OF_ORDER = enum.auto()
    UNFILLED = enum.auto()
    NO_SUCH_ROW = enum.auto()
    NEGATIVE = enum.auto()
    HALF_A_PREFIX = enum.auto()

    def explain(self, capacity: int) -> str:
        return {
            Fault.OVERFLOW: f"ran past its {capacity} slots: make it with a larger max_length or, "
            "if it grows, call kv.reserve first",
            Fault.NO_PAGE: "had no page to write to: call kv.reserve first, or give more pages",
            Fault.EVICTED: f"needed keys that its {capacity} slots no longer hold: the mask sees "
            "further than the cache's window",
            Fault.ROLLBACK: "were cropped by more than they keep: make the cache with more `spare`",
            Fault.OUT_OF_ORDER: "got positions that do not follow those before: kv.crop or "
            "kv.reset them first",
            Fault.UNFILLED: "were read before they were filled: give the encoder's keys and values",
            Fault.HALF_A_PREFIX: "got only part of the mask's prefix: give all of it in one call",
            Fault.NEGATIVE: "were given a negative length: in an array, give the lengths to keep",
            Fault.NO_SUCH_ROW: "were taken from rows that do not exist",
        }[self]


def noted(faults: jax.Array, fault: Fault, rows: jax.Array) -> jax.Array:
    """`faults`, with `fault` for each of `rows` that has none yet."""
    return jnp.where((faults == Fault.NONE.value) & rows, fault.value, faults)
