"""What a transform says of its work."""

import dataclasses
from typing import Self


@dataclasses.dataclass(frozen=True)
class Info:
    """What a transform says of its work. If it `skipped`, what it returned is not used.

    `a | b` is `a` followed by a clean-up `b`, and ORs the last two flags. `a & b` is one transform
    on two graphs, and ANDs them. Both sum the matches, and are skipped only if both were.

    >>> Info(num_matches=2) | Info(is_clean=True)
    Info(skipped=False, num_matches=2, is_clean=True, has_valid_shapes=False)
    """

    skipped: bool = False
    num_matches: int = 0
    is_clean: bool = False  # no dead code, and nothing computed twice
    has_valid_shapes: bool = False

    @classmethod
    def of(cls, matches: int) -> Self:
        """For a transform that changes nothing where it finds no match."""
        return cls(skipped=not matches, num_matches=matches)

    def __or__(self, other: "Info") -> "Info":
        flags = self.is_clean or other.is_clean, self.has_valid_shapes or other.has_valid_shapes
        return self._with(other, *flags)

    def __and__(self, other: "Info") -> "Info":
        flags = self.is_clean and other.is_clean, self.has_valid_shapes and other.has_valid_shapes
        return self._with(other, *flags)

    def _with(self, other: "Info", *flags: bool) -> "Info":
        return Info(self.skipped and other.skipped, self.num_matches + other.num_matches, *flags)
