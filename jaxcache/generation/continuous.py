"""Continuous batching: requests join as pages come free, and leave as they end."""

import dataclasses
import math
from collections import deque
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcache import kv
from jaxcache.generation import batching
from jaxcache.generation.pool import Holding, Pool
from jaxcache.generation.requests import Requests
from jaxcache.generation.routing import Routing
from jaxcache.generation.sampling import Sampler
from jaxcache.generation.session import Call, Layout, Session, Work, abstract_ids
from jaxcache.kv.cache import layers_of
from jaxcache.kv.kinds import innermost, with_innermost
from jaxcache.memory.tiers import shard_bytes

# A prompt is cut into rows this wide, so that prompts of any lengths fill steps of one shape.
_ROW_TOKENS = 64
_MOST_PREFILL_TOKENS = 1024  # in one step, since a single request may be all that can join


@dataclasses.dataclass
class _Running:
    number: int
    slot: int
    holding: Holding
    stored: int  # the tokens in the cache


class _Row(NamedTuple):
    request: _Running
    tokens: list[int]
    start: int


class Continuous:
    def __init__(
        self,
        session: Session,
        requests: Requests,
        kind: Any,
        sampler: Sampler,
        max_batch: int,
        free_memory_ratio: float,
    ) -> None:
        self._session, self._requests, self._sampler = session, requests, sampler
        self._lengths = [
            len(p) + max(n, 1) - 1 for p, n in zip(requests.prompts, requests.limits, strict=True)
        ]
        self._capacity = batching.cache_length(max(self._lengths))
        self._size, pages = innermost(kind).page_size, innermost(kind).pages
        most_slots = min(_rounded_rows(len(self._lengths)), max_batch)
        needs = sorted((-(-length // self._size) for length in self._lengths), reverse=True)
        if pages is None:
            pages = self._pages_that_fit(kind, most_slots, needs, free_memory_ratio)
        elif pages < needs[0]:
            number = self._lengths.index(max(self._lengths))
            raise kv.CacheError(
                f"prompt {number} may need {needs[0]} pages, and the pool has {pages}"
            )
        self._kind = _with_pages(kind, pages)
        # An idle row costs as much as a busy one, so there are about as many as the pool can serve.
        shared = len(_common_start(requests.prompts)) // self._size
        typical = max(sum(needs) / len(needs) - shared, 1)
        self._slots = min(most_slots, _rounded_rows(math.ceil(max(pages - shared, 1) / typical)))
        self._cache = session.init_cache.eval_shape(self._slots, self._capacity, self._kind)
        # Other state, or an input, makes a page depend on more than the tokens up to it.
        self._splits = (
            all(layer.is_paged for layer in layers_of(self._cache)) and not requests.inputs
        )
        self.pool = Pool(pages, self._size, shares=self._splits)
        self.running: list[_Running] = []

    def work(self) -> Work:
        return self._work(self._kind, self._slots)

    def _work(self, kind: Any, slots: int) -> Work:
        def calls(width: int) -> tuple[Call, list[Call]]:
            cache = self._session.init_cache.eval_shape(slots, self._capacity, kind)
            shapes = [(_prefill_shape(width), self._requests.inputs)]
            shapes += [((rows, 1), self._requests.later_inputs) for rows in _decode_rows(slots)]
            steps = [
                Call(
                    cache,
                    *abstract_ids(*shape),
                    self._sampler,
                    inputs,
                    self._routing([], shape[0], inputs),
                )
                for shape, inputs in shapes
            ]
            return max(steps, key=lambda call: call.tokens.size), steps

        widest = min(self._session.widest(1), _MOST_PREFILL_TOKENS)
        family = slots, self._capacity, kind
        return Work(family, (), (self._sampler, self._requests.inputs), widest, calls)

    def start(self, params: Any) -> None:
        self._params = params
        self._cache = self._session.init_cache(self._slots, self._capacity, self._kind)

    def run(self, layout: Layout) -> None:
        requests, free_slots = self._requests, list(range(self._slots))
        waiting = deque(number for number, limit in enumerate(requests.limits) if limit)
        while waiting or self.running:
            joined = []
            while waiting and free_slots:
                number = waiting[0]
                if not (found := self.pool.admit(requests.prompts[number], self._lengths[number])):
                    break
                joined.append(_Running(waiting.popleft(), free_slots.pop(), *found))
            self.running += joined
            for request in self._prefill(joined, layout.width) if joined else self._decode():
                self.running.remove(request)
                self.pool.release(request.holding)
                free_slots.append(request.slot)

    def _prefill(self, joined: list[_Running], width: int) -> list[_Running]:
        """Returns the requests that have ended."""
        (count, width), ended = _prefill_shape(width), []
        rows: list[_Row] = []
        for request in joined:
            prompt = self._requests.prompts[request.number]
            # The short row comes first, since the last token must be in the last column.
            for stop in reversed(range(len(prompt), request.stored, -width)):
                # A layer writes all its rows before it reads any, so pages let them go together.
                if len(rows) == count or (
                    rows and rows[-1].request is request and not self._splits
                ):
                    ended += self._step(rows, count, width, self._requests.inputs)
                    rows = []
                start = max(stop - width, request.stored)
                rows.append(_Row(request, prompt[start:stop], start))
                request.stored = stop
        return ended + self._step(rows, count, width, self._requests.inputs)

    def _decode(self) -> list[_Running]:
        rows = []
        for request in self.running:
            rows.append(_Row(request, self._requests.answers[request.number][-1:], request.stored))
            request.stored += 1
            self.pool.extend(request.holding, request.stored)
        count = min(count for count in _decode_rows(self._slots) if count >= len(rows))
        return self._step(rows, count, 1, self._requests.later_inputs)

    def _step(self, rows: list[_Row], count: int, width: int, inputs: Any) -> list[_Running]:
        tokens, positions = (
            np.zeros((count, width), np.int32),
            np.full((count, width), -1, np.int32),
        )
        for i, (_, own, start) in enumerate(rows):
            tokens[i, -len(own) :], positions[i, -len(own) :] = own, range(start, start + len(own))
        routing = self._routing([row.request for row in rows], count, inputs)
        call = Call(self._cache, tokens, positions, self._sampler, inputs, routing)
        self._cache, chosen, _ = self._session.advance(self._params, *call)
        return [
            request
            for (request, own, start), (token,) in zip(
                rows, np.asarray(chosen).tolist(), strict=False
            )
            if start + len(own) >= len(self._requests.prompts[request.number])
            and not self._requests.add(request.number, token, self._cache)
        ]

    def _routing(self, requests: list[_Running], count: int, inputs: Any) -> Routing:
        numbers, slots = np.zeros((2, count), np.int32)
        tables = np.full((count, -(-self._capacity // self._size)), -1, np.int32)
        for i, request in enumerate(requests):
            numbers[i], slots[i] = request.number, request.slot
            tables[i, : len(request.holding.pages)] = request.holding.pages
        return Routing(numbers, None, slots, tables, self._requests.count_for(inputs))

    def _pages_that_fit(self, kind: Any, slots: int, needs: list[int], ratio: float) -> int:
        """As many as can be used, in the memory that the weights and a step's work leave."""
        least, most = _coarse(needs[0], math.ceil), _coarse(sum(needs[:slots]), math.ceil)
        if most == least:
            return least

        def nbytes(pages: int) -> int:
            cache = self._session.init_cache.eval_shape(
                slots, self._capacity, _with_pages(kind, pages)
            )
            return sum(map(shard_bytes, jax.tree.leaves(cache)))

        spare = self._session.spare_bytes(self._work(_with_pages(kind, least), slots))
        more = ratio * spare / (nbytes(least + 1) - nbytes(least))
        return max(least, _coarse(int(min(least + more, most)), math.floor))


def is_paged(session: Session, kind: Any) -> bool:
    if not isinstance(innermost(kind), kv.Paged):
        return False
    layers = layers_of(session.init_cache.eval_shape(1, 128, kind))
    return any(layer.is_paged for layer in layers)


def _with_pages(kind: Any, pages: int) -> Any:
    return with_innermost(kind, kv.Paged(innermost(kind).page_size, pages))


def _decode_rows(slots: int) -> list[int]:
    """Fewer rows serve the last requests."""
    return [slots // 4, slots] if slots >= 16 else [slots]


def _prefill_shape(tokens: int) -> tuple[int, int]:
    return max(tokens // _ROW_TOKENS, 1), min(tokens, _ROW_TOKENS)


def _rounded_rows(count: int) -> int:
    return batching.power_of_two(count) if count < 8 else count + -count % 8


def _coarse(count: int, direction: Any) -> int:
    """One of eight sizes in each doubling, so that a like request compiles nothing."""
    step = 1 << max(count.bit_length() - 4, 0)
    return direction(count / step) * step


def _common_start(prompts: list[list[int]]) -> list[int]:
    first, last = min(prompts), max(prompts)
    return first[
        : next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), None)
    ]
