"""Byte counts as people write and read them."""

import math
import numbers
import re
from decimal import Decimal

Size = int | float | str

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def parse_size(size: Size) -> int:
    """The bytes that `size` stands for. `GB` counts in thousands and `GiB` in 1,024s.

    >>> parse_size("1.5 gb"), parse_size("2KiB"), parse_size(64)
    (1500000000, 2048, 64)
    """
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        if math.isfinite(size) and size >= 0:
            return int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(Decimal(number) * (1024 if binary else 1000) ** power)
    raise ValueError(
        f"{size!r} is not a size: give a number of bytes, or one with a unit, as in 512MB or 8GiB"
    )


def format_size(nbytes: int) -> str:
    """`nbytes` in binary units, rounded up so that a printed minimum is enough when typed back.

    >>> format_size(269_000_000)
    '256.6 MiB'
    """
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    if power == 0:
        return f"{nbytes} B"
    tenths = -(-nbytes * 10 // 1024**power)
    return f"{tenths / 10:.1f} {'KMGT'[power - 1]}iB"


def size_table(rows: dict[str, int]) -> str:
    """Labels and sizes in two aligned columns."""
    width = max(map(len, rows))
    return "\n".join(f"{label:<{width}}  {format_size(n):>10}" for label, n in rows.items())
