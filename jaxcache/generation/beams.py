"""Beam search, with the results of transformers' at its default settings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcache.generation.lockstep import Lockstep
from jaxcache.generation.requests import Requests, check_token
from jaxcache.generation.sampling import NO_TOKEN, is_broken
from jaxcache.generation.session import Layout


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Candidates:
    """Chooses each row's likeliest tokens: enough that the beams go on even if some end."""

    count: int

    def __call__(self, logits: jax.Array, positions: jax.Array, rows: Any) -> Any:
        logits = logits.astype(jnp.float32)
        scores, tokens = lax.top_k(jax.nn.log_softmax(logits), min(self.count, logits.shape[-1]))
        return jnp.where(is_broken(logits)[:, None], NO_TOKEN, tokens), scores


@dataclasses.dataclass
class _Search:
    """One prompt's beams. A finished text scores its log-probability over a power of its length."""

    beams: int
    limit: int
    ends: frozenset[int]
    length_penalty: float
    texts: list[list[int]] = dataclasses.field(default_factory=lambda: [[]])
    scores: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1, np.float32))
    finished: list[tuple[float, list[int]]] = dataclasses.field(default_factory=list)

    @property
    def is_over(self) -> bool:
        if not self.texts or len(self.texts[0]) == self.limit:
            return True
        if len(self.finished) < self.beams:
            return False
        return self._weighed(self.scores[0], self.texts[0]) <= self.finished[-1][0]

    def extend(self, tokens: np.ndarray, scores: np.ndarray) -> list[int]:
        """Takes each beam's candidates, and returns the beam that each new one continues."""
        totals = self.scores[:, None] + scores[: len(self.texts)]
        going = []
        for rank, index in enumerate(np.argsort(-totals, axis=None, kind="stable")):
            beam, choice = divmod(int(index), totals.shape[1])
            text, score = [*self.texts[beam], int(tokens[beam, choice])], totals[beam, choice]
            if rank < self.beams and (text[-1] in self.ends or len(text) == self.limit):
                self.finished.append((self._weighed(score, text), text))
            if text[-1] not in self.ends:
                going.append((beam, text, score))
            if len(going) == self.beams:
                break
        self.finished = sorted(self.finished, key=lambda pair: -pair[0])[: self.beams]
        self.texts, self.scores = [x[1] for x in going], np.array([x[2] for x in going])
        return [beam for beam, _, _ in going]

    def _weighed(self, score: float, text: list[int]) -> float:
        return score / len(text) ** self.length_penalty


def search(
    steps: Lockstep, layout: Layout, requests: Requests, beams: int, length_penalty: float
) -> None:
    searches = [_Search(beams, limit, requests.ends, length_penalty) for limit in requests.limits]
    chosen, positions = steps.prefill(layout)
    chosen, positions = jax.tree.map(
        lambda x: np.repeat(np.asarray(x), beams, 0), (chosen, positions)
    )
    while True:
        candidates, scores = (np.asarray(x).reshape(len(searches), beams, -1) for x in chosen)
        parents = np.arange(len(searches) * beams, dtype=np.int32)
        tokens = np.zeros((len(parents), 1), np.int32)
        for number, own in enumerate(searches):
            if not own.is_over:
                check_token(number, candidates[number].min(), steps.cache)
                for i, beam in enumerate(own.extend(candidates[number], scores[number])):
                    parents[number * beams + i] = number * beams + beam
                    tokens[number * beams + i] = own.texts[i][-1]
        if all(own.is_over for own in searches):
            break
        chosen, positions = steps.advance(tokens, positions, steps.routing(parents))
    for number, own in enumerate(searches):
        for token in own.finished[0][1] if own.finished else ():
            requests.add(number, token, steps.cache)
