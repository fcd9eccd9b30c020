"""`generate`: prompts in, new tokens out."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxcache import kv
from jaxcache.generation import batching
from jaxcache.generation.model import Model
from jaxcache.generation.sampling import NO_TOKEN, Sampler
from jaxcache.generation.session import Layout, Session, Shape
from jaxcache.memory.sizes import Size, parse_size


def generate(
    model: Model,
    prompts: Iterable[Iterable[int]],
    max_new_tokens: int = 32,
    *,
    device_memory: Size | None = None,
    host_memory: Size | None = None,
    cache: Any = None,
    inputs: Mapping[str, Any] | None = None,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    eos_token_ids: int | Iterable[int] | None = None,
    on_token: Callable[[int, int], object] | None = None,
    on_ready: Callable[[], object] | None = None,
    progress: bool = False,
) -> list[list[int]]:
    """The new tokens for each prompt, its end token included.

    Compiled steps and placed weights are kept with `model` for the next call.

    Args:
        prompts: Lists of token ids, of any lengths.
        device_memory, host_memory: The budgets, as for `stream`. The first covers the cache.
        cache: The kind of cache, such as `kv.Full()`. It is sized to the request.
        inputs: More keyword arguments for every `model.step`.
        temperature: 0 takes the likeliest token. Above that, tokens are drawn, by `seed`, from the
            `top_k` likeliest, and of those from the likeliest that make up `top_p` of the whole.
        eos_token_ids: The tokens that end a row. None means the model's, and `()` means none.
        on_token: Called as `on_token(row, token)` as each token comes.
        on_ready: Called once all is compiled and loaded, before the first step.
        progress: Whether to show bars while compiling and loading.
    """
    rows = batching.as_rows(prompts)
    sampler = Sampler.of(temperature, top_k, top_p, seed)
    ends = model.eos_token_ids if eos_token_ids is None else eos_token_ids
    ends = set(map(operator.index, ends if isinstance(ends, Iterable) else [ends]))
    session = _session(model, device_memory, host_memory)
    results: list[list[int]] = [[] for _ in rows]
    if operator.index(max_new_tokens) < 0:
        raise ValueError(f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    if not rows or not max_new_tokens:
        return results

    longest = max(map(len, rows))
    capacity = batching.cache_length(longest + max_new_tokens - 1)
    shape = Shape(len(rows), longest, capacity, cache, sampler, dict(inputs or {}))
    with session.lock:
        layout = session.layout(shape, progress=progress)
        params = session.params(layout.tiers, progress=progress)
    decoder = _Decoder(session, params, shape, session.init_cache(len(rows), capacity, cache))
    if on_ready is not None:
        on_ready()

    unfinished = list(range(len(rows)))
    for tokens in decoder.steps(rows, layout, max_new_tokens):
        for row in unfinished:
            if tokens[row] == NO_TOKEN:
                kv.check(decoder.cache)
                raise FloatingPointError(
                    f"the logits of prompt {row} are not finite: either it holds a token outside "
                    "the model's vocabulary, or the model overflows its dtype"
                )
            results[row].append(tokens[row])
            if on_token is not None:
                on_token(row, tokens[row])
        if not (unfinished := [row for row in unfinished if tokens[row] not in ends]):
            break
    return results


def plan_generation(
    model: Model,
    *,
    batch: int,
    prompt_tokens: int,
    max_new_tokens: int,
    device_memory: Size | None = None,
    host_memory: Size | None = None,
) -> Layout:
    """How `generate` would serve a greedy request. `model.params` may be abstract."""
    capacity = batching.cache_length(prompt_tokens + max_new_tokens - 1)
    shape = Shape(batch, prompt_tokens, capacity, None, Sampler(), {})
    return _session(model, device_memory, host_memory).layout(shape, compiled=False)


def _session(model: Model, *budgets: Size | None) -> Session:
    return Session.of(model, *(None if size is None else parse_size(size) for size in budgets))


@dataclasses.dataclass
class _Decoder:
    session: Session
    params: Any
    shape: Shape
    cache: Any

    def steps(self, rows: list[list[int]], layout: Layout, count: int) -> Iterator[list[int]]:
        """One token for each row, `count` times."""
        for chunk in batching.chunks(rows, layout.width):
            state = self._advance(*chunk)
        # Starting a step before reading the last one's tokens hides Python's time. A step that
        # moves weights is too slow to be worth that, or to be wasted after an end token.
        resident = layout.plan.moved_bytes == 0
        for done in range(1, count + 1):
            tokens = state[0]
            runs_ahead = resident and 1 < done < count  # nothing may delay the first token
            if runs_ahead:
                state = self._advance(*state)
            yield np.asarray(tokens)[:, 0].tolist()
            if not runs_ahead and done < count:
                state = self._advance(*state)

    def _advance(self, tokens: Any, positions: Any) -> tuple[Any, Any]:
        rest = self.shape.sampler, self.shape.inputs
        self.cache, *state = self.session.advance(self.params, self.cache, tokens, positions, *rest)
        return state[0], state[1]
