"""All that generation knows of a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxcache.memory.stored import Stored


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A language model as weights and pure functions.

    Attributes:
        params: Any pytree of arrays, in any tier.
        step: `step(params, cache, tokens, positions, *, last_only=False, **inputs)` gives
            `(logits, cache)`. Tokens and positions are `[batch, tokens]`, with position -1 for
            padding; logits are `[batch, tokens or 1, vocab]`. `cache=None` is the training forward.
        init_cache: `init_cache(batch, max_length, kind=None)` gives an empty cache.
        eos_token_ids: The tokens that end a text.
        first_step_inputs: The names of the `inputs` that `step` needs only once, because it keeps
            what it makes of them in the cache, as an encoder's.
        max_length: The most positions that `step` takes, if there is a limit.
    """

    params: Any = dataclasses.field(repr=False)
    step: Callable[..., tuple[Any, Any]]
    init_cache: Callable[..., Any]
    eos_token_ids: tuple[int, ...] = ()
    first_step_inputs: tuple[str, ...] = ()
    max_length: int | None = None
    # Where `generate` keeps compiled steps and placed weights. They go when the model does.
    _kept: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)


def check_is_read(params: dict[str, Any]) -> None:
    if any(isinstance(weight, Stored) for weight in params.values()):
        raise TypeError("the weights are on disk: use jc.stream(model.step), or jc.onload them")
