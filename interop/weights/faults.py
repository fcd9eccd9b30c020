"""One error for everything about a checkpoint that does not fit a model."""

import dataclasses
import difflib
import heapq
import re
from collections.abc import Collection, Iterable

# Each name is compared with every name on the other side, for as long as this lasts.
_COMPARISONS = 2_000_000


@dataclasses.dataclass
class Faults:
    """`missing` and `unused` hold each name, as it is matched, and what is said of it."""

    missing: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    unused: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    misshapen: list[str] = dataclasses.field(default_factory=list)
    ambiguous: list[str] = dataclasses.field(default_factory=list)
    refused: list[str] = dataclasses.field(default_factory=list)

    def check(self, keys: Iterable[str], slots: Iterable[str], idle: Collection[str]) -> None:
        """`keys` and `slots` are all the names on each side, and `idle` rules matched none."""
        kinds = {
            "missing from the checkpoint": _with_nearest(self.missing, dict(self.unused) or keys),
            "unused by the model": _with_nearest(self.unused, dict(self.missing) or slots),
            "misshapen": self.misshapen,
            "ambiguous": self.ambiguous,
            "refused": self.refused,
        }
        lines = []
        for kind, faults in kinds.items():
            lines += [f"{len(faults)} {kind}:", *(f"  {line}" for line in faults)] if faults else []
        if not lines:
            return
        if idle:
            lines.append(f"These rules matched no key: {', '.join(sorted(idle))}.")
        if self.missing or self.unused:
            lines.append(
                "rename={pattern: replacement} renames keys, and {pattern: None} drops them."
            )
        raise ValueError("\n".join(["the weights do not fit the model", *lines]))


def _with_nearest(faults: list[tuple[str, str]], others: Iterable[str]) -> list[str]:
    lines = [line for _, line in faults]
    words = {other: _words(other) for other in others} if faults else {}
    for i, (name, _) in enumerate(faults[: _COMPARISONS // max(len(words), 1_000)]):
        own = _words(name)
        few = heapq.nsmallest(8, words, key=lambda other: len(own ^ words[other]))
        if nearest := difflib.get_close_matches(name, few, n=2, cutoff=0.3):
            lines[i] += f"; nearest: {', '.join(map(repr, nearest))}"
    return lines


def _words(name: str) -> set[str]:
    return set(re.split(r"[._]", name))
