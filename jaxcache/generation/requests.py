"""One call of `generate`: what is asked, and the answers so far."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxcache import kv
from jaxcache.generation.sampling import NO_TOKEN


@dataclasses.dataclass(frozen=True)
class Requests:
    prompts: list[list[int]]
    limits: list[int]  # the most new tokens for each
    ends: frozenset[int]
    inputs: dict[str, Any]
    later_inputs: dict[str, Any]  # those that are still needed after the first step
    on_token: Callable[[int, int], object] | None
    answers: list[list[int]]

    def add(self, number: int, token: int, cache: Any) -> bool:
        """Returns whether that request goes on."""
        check_token(number, token, cache)
        self.answers[number].append(token)
        if self.on_token is not None:
            self.on_token(number, token)
        return token not in self.ends and len(self.answers[number]) < self.limits[number]

    def count_for(self, inputs: dict[str, Any]) -> int:
        """`Routing.count`, which must not compile a step anew if nothing depends on it."""
        return len(self.prompts) if inputs else -1


def check_token(number: int, token: int, cache: Any) -> None:
    if token == NO_TOKEN:
        kv.check(cache)
        raise FloatingPointError(
            f"the logits of prompt {number} are not finite: either it holds a token outside the "
            "model's vocabulary or is longer than the model takes, or the model overflows its dtype"
        )
