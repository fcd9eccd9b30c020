"""`rename`: what becomes of each of a checkpoint's keys."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# What DataParallel, torch.compile, FSDP and activation checkpointing add to the names they wrap.
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original([01])$")


@dataclasses.dataclass(frozen=True)
class Stack:
    r"""A replacement in `rename` that stacks keys which differ by a number along a first axis.

    In `{r"layers\.(\d+)\.": Stack("layers.")}` the number is the pattern's first `group`.
    """

    replacement: str
    group: int | str = 1


Replacement = str | tuple[str, ...] | list[str] | Stack | None
Rename = Mapping[Any, Replacement] | None


class Renamed(NamedTuple):
    """A name that a key, or a part of it, has come to."""

    name: str
    split: tuple[tuple[int, int], ...] = ()  # which part it is, and of how many, at each cut
    fuse: tuple[int, ...] = ()  # its place among the keys that are joined
    stack: tuple[int, ...] = ()


class Rule(NamedTuple):
    patterns: tuple[re.Pattern[str], ...]
    replacement: Replacement

    def __str__(self) -> str:
        return " + ".join(repr(pattern.pattern) for pattern in self.patterns)

    def apply(self, old: Renamed) -> list[Renamed] | None:
        """None if it does not match."""
        for place, pattern in enumerate(self.patterns):
            if match := pattern.search(old.name):
                fuse = (place, *old.fuse) if len(self.patterns) > 1 else old.fuse
                try:
                    return self._replace_in(old._replace(fuse=fuse), match)
                except (re.error, IndexError) as error:
                    raise ValueError(f"the rule for {self} is faulty: {error}") from None
        return None

    def _replace_in(self, old: Renamed, match: re.Match[str]) -> list[Renamed]:
        new, sub = self.replacement, match.re.sub
        if new is None:
            return []
        if isinstance(new, str):
            return [old._replace(name=sub(new, old.name))]
        if isinstance(new, Stack):
            if not (number := match[new.group] or "").isdecimal():
                raise IndexError(f"its group {new.group} is {number!r} in {old.name!r}, no number")
            stack = (*old.stack, int(number))
            return [old._replace(name=sub(new.replacement, old.name, count=1), stack=stack)]
        return [
            old._replace(name=sub(part, old.name), split=(*old.split, (i, len(new))))
            for i, part in enumerate(new)
        ]


class Rules:
    """The rules of `rename`. Each applies, in order, to what the ones before it have made."""

    def __init__(self, rename: Rename) -> None:
        if not isinstance(rename := {} if rename is None else rename, Mapping):
            raise TypeError(f"rename is a {type(rename).__name__}, not a dict of patterns")
        self.rules = [_rule(patterns, new) for patterns, new in rename.items()]
        self.unmatched = set(map(str, self.rules))
        # A rule that names a wrapper expects to see it.
        named = {word for rule in self.rules for word in re.findall(r"\w+", str(rule))}
        self._wrappers = set(WRAPPERS) - named

    def plain(self, key: str) -> str:
        """`key` without wrappers, and with weight norm in its older spelling."""
        if "mod" in key:
            *layers, leaf = key.split(".")
            key = ".".join([*(part for part in layers if part not in self._wrappers), leaf])
        if "original" in key:
            key = _PARAMETRIZED.sub(lambda match: f"{match[1]}_{'gv'[int(match[2])]}", key)
        return key

    def apply(self, key: str) -> list[Renamed]:
        """Nothing, if a rule drops `key`."""
        names = [Renamed(self.plain(key))]
        for rule in self.rules:
            results = [rule.apply(name) for name in names]
            if any(result is not None for result in results):
                self.unmatched.discard(str(rule))
                pairs = zip(names, results, strict=True)
                names = [new for old, made in pairs for new in ([old] if made is None else made)]
        return names


def _rule(patterns: Any, new: Any) -> Rule:
    is_split = isinstance(new, tuple | list) and new and all(isinstance(x, str) for x in new)
    if not (is_split or isinstance(new, str | Stack | None)):
        raise TypeError(
            f"rename gives {new!r} for {patterns!r}: give a string, several, a Stack or None"
        )
    try:
        return Rule(
            tuple(map(re.compile, patterns if type(patterns) is tuple else [patterns])), new
        )
    except re.error as error:
        raise ValueError(f"{patterns!r} in rename is no regular expression: {error}") from None
