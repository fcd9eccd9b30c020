"""Running `rename` backwards, when there is no checkpoint to say what the keys were.

That is possible only for a rule that puts one text in the place of another.
"""

import re
from typing import NamedTuple

from interop.weights.rules import Rule, Rules, Stack

_PATTERN_PART = re.compile(r"(\((?!\?)[^()]*\))|\\(\W)|(\\b|[$^])|([\w.\- /])")
_REPLACEMENT_PART = re.compile(r"\\(\d)|\\g<(\d+)>|([^\\])")


class _Inverse(NamedTuple):
    pattern: re.Pattern[str]
    parts: list[str | int]  # texts, and the numbers of the rule's own groups
    stacked_group: int | str | None


class Undoing:
    def __init__(self, rules: Rules) -> None:
        self._inverses = [inverse for rule in reversed(rules.rules) for inverse in _invert(rule)]

    def keys(self, name: str, shape: tuple[int, ...]) -> tuple[list[str], int]:
        """The keys that come to `name`, and how many rules they go through."""
        keys, undone = [name], 0
        stacks = [inverse for inverse in self._inverses if inverse.stacked_group is not None]
        for inverse in self._inverses:
            if inverse.pattern.search(keys[0]):
                if inverse.stacked_group is not None and (
                    (len(stacks) > 1 and keys[1:]) or not shape
                ):
                    raise ValueError(f"rename cannot be undone for {name!r}: give like=")
                count = 1 if inverse.stacked_group is None else shape[0]
                keys = [_undo(inverse, key, i) for key in keys for i in range(count)]
                undone += 1
        return keys, undone


def _undo(inverse: _Inverse, key: str, index: int) -> str:
    def original(match: re.Match[str]) -> str:
        groups = {inverse.stacked_group: str(index)}
        groups |= {int(name[1:]): text for name, text in match.groupdict().items()}
        return "".join(part if isinstance(part, str) else groups[part] for part in inverse.parts)

    return inverse.pattern.sub(original, key)


def _invert(rule: Rule) -> list[_Inverse]:
    new, text = rule.replacement, rule.patterns[0].pattern
    if new is None:
        return []
    stacked = new.group if isinstance(new, Stack) else None
    texts = [new.replacement] if isinstance(new, Stack) else [new] if isinstance(new, str) else new
    inverses = [_invert_one(text, replacement, stacked) for replacement in texts]
    if len(rule.patterns) > 1 or None in inverses:
        raise ValueError(
            f"the rule for {rule} cannot be undone from the model's names alone: give like=, the "
            "checkpoint or torch module whose keys are wanted"
        )
    return list(filter(None, inverses))


def _invert_one(pattern: str, replacement: str, stacked: int | str | None) -> _Inverse | None:
    old, new = list(_PATTERN_PART.finditer(pattern)), list(_REPLACEMENT_PART.finditer(replacement))
    if "".join(x[0] for x in old) != pattern or "".join(x[0] for x in new) != replacement:
        return None
    groups = dict(enumerate((part[1] for part in old if part[1]), 1))
    numbers = iter(groups)
    parts = [next(numbers) if x[1] else x[2] or x[4] for x in old if not x[3]]
    used = [int(part[1] or part[2]) for part in new if not part[3]]
    if sorted([*used, stacked] if isinstance(stacked, int) else used) != list(groups):
        return None
    # What only removes text leaves no mark of where the text was.
    before = set(re.findall(r"[^.]+", "".join(p if isinstance(p, str) else "." for p in parts)))
    after = set(re.findall(r"[^.]+", "".join(part[3] or "." for part in new)))
    if (after < before and stacked is None) or not (after or used):
        return None
    inner = iter(f"(?P<g{number}>{groups[number][1:-1]})" for number in used)
    body = "".join(re.escape(part[3]) if part[3] else next(inner) for part in new)
    start = "^" if pattern.startswith("^") else r"(?<![^\W_])" * replacement[0].isalpha()
    end = "$" if pattern.endswith("$") else r"(?![a-zA-Z])" * replacement[-1].isalpha()
    return _Inverse(re.compile(start + body + end), parts, stacked)
