"""Decoding a batch whose rows all start together, and take each step together."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxcache import kv
from jaxcache.generation import batching
from jaxcache.generation.requests import Requests
from jaxcache.generation.routing import Routing
from jaxcache.generation.session import Call, Layout, Session, Work, abstract_ids
from jaxcache.kv.cache import grown


class Lockstep:
    """`chooser` is a `Sampler` or, for `beams` rows to a prompt, `Candidates`."""

    def __init__(
        self, session: Session, requests: Requests, kind: Any, chooser: Any, beams: int = 1
    ) -> None:
        self._session, self._requests, self._kind = session, requests, kind
        self._chooser, self._beams = chooser, beams
        self._batch, self._longest = len(requests.prompts), max(map(len, requests.prompts))
        self._capacity = batching.cache_length(self._longest + max(*requests.limits, 1) - 1)
        self._params: Any = None
        self.cache: Any = None

    def work(self) -> Work:
        inputs, later = self._requests.inputs, self._requests.later_inputs
        session, rows = self._session, self._batch * self._beams

        def calls(width: int) -> tuple[Call, list[Call]]:
            empty = session.init_cache.eval_shape(self._batch, self._capacity, self._kind)
            started = jax.eval_shape(lambda cache: grown(cache, self._longest), empty)
            spread = jax.eval_shape(self._spread, started) if self._beams > 1 else started
            full = jax.eval_shape(lambda cache: grown(cache, self._capacity), spread)
            first, *rest = batching.chunk_widths(self._longest, width)
            chunks = [
                (first, inputs),
                *((n, later) for n in set(rest) if n != first or inputs.keys() != later.keys()),
            ]
            steps = [
                Call(started, *abstract_ids(self._batch, n), self._chooser, own, Routing())
                for n, own in chunks
            ]
            routing = self.routing(np.arange(rows, dtype=np.int32))
            steps.append(Call(spread, *abstract_ids(rows, 1), self._chooser, later, routing))
            ids = abstract_ids(rows, max(n for n, _ in chunks))
            routing = routing if self._beams == 1 else self.routing(routing.parents, inputs)
            return Call(full, *ids, self._chooser, inputs, routing), steps

        bucket = -(-self._longest // batching.SMALLEST_CHUNK)
        widest = max(batching.chunk_widths(self._longest, session.widest(self._batch)))
        family = self._batch, self._beams, self._capacity
        return Work(family, (bucket, self._kind), (self._chooser, inputs), widest, calls)

    def routing(self, parents: np.ndarray, inputs: Any = None) -> Routing:
        if self._beams == 1:
            return Routing()
        requests = np.arange(len(parents), dtype=np.int32) // self._beams
        count = self._requests.count_for(inputs or self._requests.later_inputs)
        return Routing(requests, parents, count=count)

    def start(self, params: Any) -> None:
        self._params = params
        self.cache = self._session.init_cache(self._batch, self._capacity, self._kind)
        self._grows, self._length = not kv.is_static(self.cache), self._longest
        self.cache = grown(self.cache, self._longest)

    def prefill(self, layout: Layout) -> tuple[Any, Any]:
        """What is chosen after each prompt, and the position for it."""
        inputs = self._requests.inputs
        for chunk in batching.chunks(self._requests.prompts, layout.width):
            call = Call(self.cache, *chunk, self._chooser, inputs, Routing())
            self.cache, chosen, positions = self._session.advance(self._params, *call)
            inputs = self._requests.later_inputs
        if self._beams > 1:
            self.cache = self._spread(self.cache)
        return chosen, positions

    def advance(self, tokens: Any, positions: Any, routing: Routing) -> tuple[Any, Any]:
        self._length += 1
        cache = grown(self.cache, self._length) if self._grows else self.cache
        call = Call(cache, tokens, positions, self._chooser, self._requests.later_inputs, routing)
        self.cache, chosen, positions = self._session.advance(self._params, *call)
        return chosen, positions

    def run(self, layout: Layout) -> None:
        requests = self._requests
        going = [row for row, limit in enumerate(requests.limits) if limit]
        for tokens in self._steps(layout, max(requests.limits)):
            if not (going := [row for row in going if requests.add(row, tokens[row], self.cache)]):
                break

    def _steps(self, layout: Layout, count: int) -> Iterator[list[int]]:
        """One token for each row, `count` times."""
        state = self.prefill(layout)
        # Starting a step before reading the last one's tokens hides Python's time. A step that
        # moves weights is too slow to be worth that, or to be wasted after an end token.
        resident = layout.plan.moved_bytes == 0
        for done in range(1, count + 1):
            tokens = state[0]
            runs_ahead = resident and 1 < done < count  # nothing may delay the first token
            if runs_ahead:
                state = self.advance(*state, Routing())
            yield np.asarray(tokens)[:, 0].tolist()
            if not runs_ahead and done < count:
                state = self.advance(*state, Routing())

    def _spread(self, cache: Any) -> Any:
        return kv.reorder(cache, np.arange(self._batch * self._beams) // self._beams)
