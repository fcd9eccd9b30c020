"""Prompts as padded chunks, in a few sizes, so that a new length rarely compiles."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

MAX_TOKENS = 1 << 24  # fp32 counts positions exactly up to here
SMALLEST_CHUNK = 16
_SMALLEST_CACHE = 128


class Chunk(NamedTuple):
    tokens: np.ndarray  # [batch, width]
    positions: np.ndarray  # -1 for padding


def as_rows(prompts: Iterable[Iterable[int]]) -> list[list[int]]:
    try:
        rows = [[operator.index(token) for token in prompt] for prompt in prompts]
    except TypeError:
        raise TypeError("prompts must be lists of token ids, as in [[1, 2, 3], [4, 5]]") from None
    for number, row in enumerate(rows):
        if not row:
            raise ValueError(f"prompt {number} is empty: it needs at least one token")
    return rows


def cache_length(tokens: int) -> int:
    """The least of 128, 256, 384, 512, 768, 1,024, 1,536, ... that holds `tokens`."""
    if tokens > MAX_TOKENS:
        raise ValueError(f"a prompt and its new tokens may be {MAX_TOKENS:,} long, not {tokens:,}")
    step = max(power_of_two(tokens) // 4, _SMALLEST_CACHE)
    return -(-tokens // step) * step


def chunk_widths(longest: int, width: int) -> list[int]:
    """The widths of the chunks that cover `longest` tokens: a power of two, then full ones."""
    full, rest = divmod(longest - 1, width)
    return [min(max(power_of_two(rest + 1), SMALLEST_CHUNK), width)] + [width] * full


def chunks(rows: Sequence[Sequence[int]], width: int) -> list[Chunk]:
    """`rows` cut into chunks of at most `width` columns.

    Padding goes on the left, so every row ends in the last column of the last chunk.
    """
    widths = chunk_widths(max(map(len, rows)), width)
    total = sum(widths)
    tokens = np.zeros((len(rows), total), np.int32)
    positions = np.full((len(rows), total), -1, np.int32)
    for number, row in enumerate(rows):
        tokens[number, -len(row) :] = row
        positions[number, -len(row) :] = np.arange(len(row))
    cuts = np.cumsum(widths[:-1], dtype=int)
    return list(map(Chunk, np.split(tokens, cuts, axis=1), np.split(positions, cuts, axis=1)))


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
