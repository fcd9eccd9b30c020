"""Which arguments are static, donated or kept resident, by position and by name."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, Self

Positions = int | Iterable[int] | None
Names = str | Iterable[str] | None


@dataclasses.dataclass(frozen=True)
class Role:
    """A set of arguments, as `jax.jit` takes one: `*_argnums` and `*_argnames`."""

    positions: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, fn: Callable[..., Any], positions: Positions, names: Names) -> Self:
        """As in `jax.jit`, if only one of the two is given, `fn`'s signature supplies the other."""
        numbers = (positions,) if isinstance(positions, int) else tuple(positions or ())
        keywords = (names,) if isinstance(names, str) else tuple(names or ())
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):  # a builtin, or no function at all
            return cls(numbers, keywords)
        kinds = [p.kind for p in parameters]
        count = kinds.count(Parameter.POSITIONAL_ONLY) + kinds.count(
            Parameter.POSITIONAL_OR_KEYWORD
        )
        if Parameter.VAR_POSITIONAL not in kinds and not all(-count <= i < count for i in numbers):
            raise ValueError(f"{numbers} are not all positions of the function's {count} arguments")
        if (positions is None) == (names is None):
            return cls(numbers, keywords)
        either = {i: p.name for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
        if names is None:
            return cls(numbers, tuple(name for i, name in either.items() if i in numbers))
        if Parameter.VAR_KEYWORD not in kinds:
            for name in set(keywords) - {p.name for p in parameters}:
                raise ValueError(f"the function has no argument named {name!r}")
        return cls(tuple(i for i, name in either.items() if name in keywords), keywords)

    def has(self, key: int | str, count: int) -> bool:
        """Whether the argument at `key` has this role, in a call with `count` positional ones."""
        if isinstance(key, str):
            return key in self.names
        return key in self.positions or key - count in self.positions
