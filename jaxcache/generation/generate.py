"""`generate`: prompts in, new tokens out."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcache.generation import batching, beams
from jaxcache.generation.continuous import Continuous, is_paged
from jaxcache.generation.lockstep import Lockstep
from jaxcache.generation.model import Model
from jaxcache.generation.requests import Requests
from jaxcache.generation.sampling import Sampler
from jaxcache.generation.session import Layout, Session
from jaxcache.memory.sizes import Size, parse_size


def generate(
    model: Model,
    prompts: Iterable[Iterable[int]],
    max_new_tokens: int | Iterable[int] = 32,
    *,
    device_memory: Size | None = None,
    host_memory: Size | None = None,
    cache: Any = None,
    inputs: Mapping[str, Any] | None = None,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    num_beams: int = 1,
    length_penalty: float = 1.0,
    max_batch: int = 64,
    free_memory_ratio: float = 0.9,
    eos_token_ids: int | Iterable[int] | None = None,
    on_token: Callable[[int, int], object] | None = None,
    on_ready: Callable[[], object] | None = None,
    progress: bool = False,
) -> list[list[int]]:
    """The new tokens for each prompt, its end token included.

    Compiled steps and placed weights are kept with `model` for the next call.

    Args:
        prompts: Lists of token ids, of any lengths.
        max_new_tokens: For all prompts, or for each.
        device_memory, host_memory: The budgets, as for `stream`. The first covers the cache.
        cache: The kind of cache, such as `kv.Quantized()`. It is sized to the request. With
            `kv.Paged()`, up to `max_batch` prompts run at once and the rest wait for room, in a
            pool that takes `free_memory_ratio` of what the weights and a step's work leave.
        inputs: More keyword arguments for `model.step`.
        temperature: 0 takes the likeliest token. Above that, tokens are drawn, by `seed`, from the
            `top_k` likeliest, and of those from the likeliest that make up `top_p` of the whole.
        num_beams: Above 1, searches for the text with the greatest log-probability over its length
            to the power of `length_penalty`.
        eos_token_ids: The tokens that end a row. None means the model's, and `()` means none.
        on_token: Called as `on_token(row, token)` as each token comes; with beams, at the end.
        on_ready: Called once all is compiled and loaded, before the first step.
        progress: Whether to show bars while compiling and loading.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"generate takes a jc.Model, not a {type(model).__name__}: see interop.load_model, "
            "or jc.transforms.deploy for a function"
        )
    requests = _requests(model, prompts, max_new_tokens, eos_token_ids, inputs, on_token)
    sampler = Sampler.of(temperature, top_k, top_p, seed)
    for name, count in ("num_beams", num_beams), ("max_batch", max_batch):
        if operator.index(count) < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")
    if num_beams > 1 and (temperature or not math.isfinite(length_penalty)):
        raise ValueError("beam search takes a finite length_penalty, and no temperature")
    if not 0 < free_memory_ratio <= 1:
        raise ValueError(
            f"free_memory_ratio must be above 0 and at most 1, not {free_memory_ratio}"
        )
    session = _session(model, device_memory, host_memory)
    if not any(requests.limits):
        return requests.answers

    steps: Lockstep | Continuous
    with session.lock:
        if num_beams > 1:
            chooser = beams.Candidates(num_beams + len(requests.ends))
            steps = Lockstep(session, requests, cache, chooser, num_beams)
        elif is_paged(session, cache):
            steps = Continuous(session, requests, cache, sampler, max_batch, free_memory_ratio)
        else:
            steps = Lockstep(session, requests, cache, sampler)
        layout = session.layout(steps.work(), progress=progress)
        params = session.params(layout.tiers, progress=progress)
    steps.start(params)
    if on_ready is not None:
        on_ready()
    if isinstance(steps, Lockstep) and num_beams > 1:
        beams.search(steps, layout, requests, num_beams, length_penalty)
    else:
        steps.run(layout)
    return requests.answers


def plan_generation(
    model: Model,
    *,
    batch: int,
    prompt_tokens: int,
    max_new_tokens: int,
    cache: Any = None,
    device_memory: Size | None = None,
    host_memory: Size | None = None,
) -> Layout:
    """How `generate` would serve greedy requests together. `model.params` may be abstract."""
    batching.cache_length(prompt_tokens)  # which refuses a length that is too great to make
    requests = Requests(
        [[0] * prompt_tokens] * batch, [max_new_tokens], frozenset(), {}, {}, None, []
    )
    session = _session(model, device_memory, host_memory)
    return session.layout(Lockstep(session, requests, cache, Sampler()).work(), compiled=False)


def _requests(
    model: Model, prompts: Any, limits: Any, ends: Any, inputs: Any, on_token: Any
) -> Requests:
    rows = batching.as_rows(prompts)
    is_each = isinstance(limits, Iterable) and getattr(limits, "ndim", 1) != 0
    limits = list(map(operator.index, limits if is_each else [limits] * len(rows)))
    if len(limits) != len(rows):
        raise ValueError(f"max_new_tokens has {len(limits)} counts for {len(rows)} prompts")
    if min(limits, default=0) < 0:
        raise ValueError(f"max_new_tokens must be 0 or more, not {min(limits)}")
    for number, (row, limit) in enumerate(zip(rows, limits, strict=True)):
        if model.max_length is not None and len(row) + limit - 1 > model.max_length:
            raise ValueError(
                f"prompt {number} has {len(row):,} tokens and may get {limit:,} more, but the "
                f"model's max_length is {model.max_length:,}"
            )
    ends = model.eos_token_ids if ends is None else ends
    ends = frozenset(map(operator.index, ends if isinstance(ends, Iterable) else [ends]))
    inputs = jax.tree.map(_as_array, dict(inputs or {}))
    if missing := [name for name in model.first_step_inputs if name not in inputs]:
        raise ValueError(f"this model needs inputs={{{missing[0]!r}: ...}}")
    for name in model.first_step_inputs:
        if (count := len(inputs[name])) != len(rows):
            raise ValueError(f"{name} has {count} rows, for {len(rows)} prompts")
    later = {name: x for name, x in inputs.items() if name not in model.first_step_inputs}
    return Requests(rows, limits, ends, inputs, later, on_token, [[] for _ in rows])


def _as_array(x: Any) -> Any:
    """For another framework's tensor, as a feature extractor may give."""
    return np.asarray(x) if hasattr(x, "__dlpack__") and not isinstance(x, jax.Array) else x


def _session(model: Model, *budgets: Size | None) -> Session:
    return Session.of(model, *(None if size is None else parse_size(size) for size in budgets))
