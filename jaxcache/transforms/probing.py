"""Learning an attention's mask, scale and cap by running it on made-up scores.

However it was written, it is accepted only if it then weighs other scores as `kv.attend` would.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.fingerprint import fingerprint
from jaxcache.graph.graph import Atom, Graph, Node, aval_of, variables
from jaxcache.graph.widening import in_fp32
from jaxcache.kv import masks
from jaxcache.transforms.attention import Attention, Pairs
from jaxcache.transforms.axes import Sizes
from jaxcache.transforms.evaluation import Evaluator
from jaxcache.transforms.flow import Flow
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Argument, Module
from jaxcache.transforms.refusals import refusal
from jaxcache.transforms.resizing import resized, sampled

_SAMPLE = 32  # positions that are tried at one time


class Softmax(NamedTuple):
    mask: masks.Mask
    scales: np.ndarray  # [terms, heads]
    cap: float | None


def learn_masks(graph: Graph, module: Module) -> tuple[Graph, Info]:
    sizes, length = module.sizes, max(module.max_length or 0, 3)
    flow, evaluate = Flow(graph, sizes), Evaluator(graph, module.params)
    learnt: dict[Hashable, Softmax] = {}  # Most layers are alike.
    programs: dict[Hashable, Any] = {}

    def follows_tokens(node: Node) -> bool:
        """The others are computed whole: scalars, and such as a cumulative sum of positions."""
        return node not in flow.mixers and any(map(sizes.holds, aval_of(node.outputs[0]).shape))

    def learn(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "attention":
            return None
        found: Attention = node.params["operation"]
        count = 1 + 2 * len(found.terms)
        extras = node.inputs[count:]
        if not flow.data.isdisjoint(variables(extras)):
            cause = "the mask of an attention depends on more than the positions"
            raise refusal(node, f"{cause} (`generate` needs none for padding)")
        feeding = evaluate.ancestry.behind(extras, follows_tokens)
        for var in feeding.inputs:
            if (draw := evaluate.ancestry.maker(var, "random_bits")) and draw in flow.mixers:
                raise flow.refusal_of(draw)
        probe = _joined(feeding, found.weigh, len(found.terms))
        leaves: dict[Var, Any] = {x: evaluate(x) for x in feeding.inputs}
        if any(leaf is None for leaf in leaves.values()):
            raise refusal(node, "the mask of an attention cannot be computed ahead of the text")
        small = (x.tobytes() if x.size < 1 << 12 else var for var, x in leaves.items())
        if (key := (shape := fingerprint(probe), _layout(found), *small)) not in learnt:
            if shape not in programs:
                small_probe = resized(probe, sizes, _sample_size(sizes, length))
                programs[shape] = jax.jit(functools.partial(in_fp32, small_probe))
            learnt[key] = _Probe(node, programs[shape], leaves, sizes, length).softmax()
        known = dataclasses.replace(found, softmax=learnt[key])
        return editor.custom("attention", known, node.inputs[:count], [node.outputs[0].aval])

    graph, count = rewrite(graph, learn)
    return graph, Info.of(count)


def _joined(feeding: Graph, weigh: Graph, terms: int) -> Graph:
    """From the scores and what `feeding` reads, to the weights and what any tanh is taken of."""
    capped = (node.inputs[0] for node in weigh.nodes if node.op == "tanh")
    weigh = dataclasses.replace(weigh, outputs=(*weigh.outputs, *capped))
    editor, scores = Editor(feeding), [Var(var.aval) for var in weigh.inputs[:terms]]
    outputs = editor.inline(weigh, *scores, *feeding.outputs)
    return Graph((*scores, *feeding.inputs), (*feeding.nodes, *editor.nodes), outputs)


def _sample_size(sizes: Sizes, length: int) -> int:
    return min(_SAMPLE, sizes.tokens, length)


def _layout(found: Attention) -> Hashable:
    pairs = found.weights, *(term.scores for term in found.terms)
    return tuple((x.query, x.key, x.heads.tobytes()) for x in pairs)


class _Probe:
    """One attention, as if the text held only a sample of its positions."""

    def __init__(
        self, node: Node, program: Any, leaves: dict[Var, Any], sizes: Sizes, length: int
    ) -> None:
        self._node, self._program, self._leaves, self._sizes = node, program, leaves, sizes
        self._count = _sample_size(sizes, length)
        # What was computed whole is as long as the trace, which may fall a little short.
        shapes = (x.shape for var, x in leaves.items() if not isinstance(var, Argument))
        self._length = (
            min(length, sizes.tokens) if any(sizes.tokens in x for x in shapes) else length
        )
        self._rng = np.random.default_rng(0)
        found: Attention = node.params["operation"]
        values = (*found.weigh.inputs[: len(found.terms)], *found.weigh.outputs)
        self._shapes = [sizes.shrunk(aval_of(x).shape, self._count) for x in values]
        pairs = *(term.scores for term in found.terms), found.weights
        *self._scores, self._weights = map(self._elements, pairs, self._shapes)

    def softmax(self) -> Softmax:
        reach = self._reach()
        if reach is None:
            mask = masks.causal
        elif reach == 1 or self._seen([1, reach])[reach][1]:
            mask = masks.sliding(reach)
        else:
            mask = masks.chunked(reach)
        with np.errstate(all="ignore"):  # What is no softmax gives NaN, which is refused below.
            scales, caps = zip(*map(self._fit, range(len(self._scores))), strict=True)
            scales = np.ones_like(scales) if reach == 1 else np.array(scales)
            found = Softmax(mask, scales, None if reach == 1 else caps[0])
            for positions in self._trials(reach or 1):
                self._verify(found, self._sample(positions))
        return found

    def _elements(self, pairs: Pairs, shape: tuple[int, ...]) -> np.ndarray:
        """Flat indices, as `[heads, queries, keys]`."""
        query, key = (
            self._sizes.shrunk([x.inner], self._count)[0] * math.prod(shape[x.axis + 1 :])
            for x in (pairs.query, pairs.key)
        )
        n, (inner, outer) = self._count, sorted([query, key])
        cut = np.arange(math.prod(shape)).reshape(-1, n, outer // inner // n, n, inner)
        order = (0, 2, 4, 1, 3) if query > key else (0, 2, 4, 3, 1)
        return cut.transpose(order).reshape(-1, n, n)[pairs.heads]

    def _sample(self, wanted: Iterable[int]) -> np.ndarray:
        valid = (int(x) for x in (*wanted, *range(self._count)) if 0 <= x < self._length)
        return np.sort(list(dict.fromkeys(valid))[: self._count]).astype(np.int32)

    def _zeros(self) -> list[np.ndarray]:
        return [np.zeros(math.prod(shape), np.float32) for shape in self._shapes[:-1]]

    def _weigh(self, scores: list[np.ndarray], positions: np.ndarray) -> tuple[np.ndarray, Any]:
        leaves = (
            positions[None] if isinstance(var, Argument) else sampled(x, self._sizes, positions)
            for var, x in self._leaves.items()
        )
        weights, *capped = self._program(*map(np.reshape, scores, self._shapes), *leaves, positions)
        return np.asarray(weights, float).ravel()[self._weights], capped

    def _seen(self, wanted: Iterable[int]) -> dict[int, dict[int, bool]]:
        """By query and key."""
        positions = self._sample(wanted)
        seen, names = self._weigh(self._zeros(), positions)[0] > 0, positions.tolist()
        if np.triu(seen, 1).any():
            raise refusal(self._node, "an attention sees later tokens")
        return {
            q: dict(zip(names, row, strict=True)) for q, row in zip(names, seen[0], strict=True)
        }

    def _reach(self) -> int | None:
        """The first query that does not see position 0, which is a window's size or a chunk's."""
        sees, blind = 0, self._length
        while blind - sees > 1:
            seen = self._seen([0, *np.linspace(sees + 1, blind - 1, self._count - 1)])
            blind = min([blind, *(query for query in seen if query and not seen[query][0])])
            sees = max([sees, *(query for query in seen if query < blind)])
        return None if blind == self._length else blind

    def _fit(self, term: int) -> tuple[np.ndarray, float | None]:
        """Query 1 sees two keys. If one has a score, their weights show what became of it."""

        def gaps(score: float) -> tuple[np.ndarray, Any]:
            scores = self._zeros()
            scores[term][self._scores[term][:, 1, 1]] = score
            weights, capped = self._weigh(scores, self._sample([]))
            return np.log(weights[:, 1, 1] / weights[:, 1, 0]), capped

        score = 1 / 8 / np.nan_to_num(np.abs(gaps(1 / 8)[0]).max() or 1, nan=1)
        found, capped = gaps(score)
        if not capped:
            return found / score, None
        cap = float(np.abs(found).max() / np.tanh(np.abs(np.asarray(capped[0], float)).max()))
        return cap * np.arctanh(found / cap) / score, float(f"{cap:.6g}")

    def _trials(self, reach: int) -> Iterable[Iterable[int]]:
        """The start, and keys on both sides of the mask's edge for queries near and far."""
        yield []
        last = self._length - 1
        anchors = [reach, 2 * reach, last, *self._rng.integers(last, size=5)]
        anchors += [1 << i for i in range(5, last.bit_length())]
        backs = 0, 1, 2, reach - 1, reach, reach + 1
        for i in range(0, len(anchors), 5):
            yield [0, 1, *(anchor - back for anchor in anchors[i : i + 5] for back in backs)]

    def _verify(self, found: Softmax, positions: np.ndarray) -> None:
        seen = np.asarray(found.mask(positions[:, None], positions[None]))  # type: ignore[arg-type]
        for spread in 0, 1, 40:  # the last would show a clip
            sizes = spread / np.maximum(np.abs(found.scales).max(axis=1), 1e-9)
            scores = [
                self._rng.normal(0, size, len(x)).astype(np.float32)
                for size, x in zip(np.nan_to_num(sizes), self._zeros(), strict=True)
            ]
            terms = np.stack(list(map(np.take, scores, self._scores)))
            logits = (terms * found.scales[..., None, None]).sum(axis=0)
            logits = np.where(
                seen, found.cap * np.tanh(logits / found.cap) if found.cap else logits, -np.inf
            )
            wanted = np.exp(logits - logits.max(axis=-1, keepdims=True))
            wanted /= wanted.sum(axis=-1, keepdims=True)
            weights = self._weigh(scores, positions)[0]
            if not spread and np.allclose(weights.sum(-1), 1) and ((weights > 0) != seen).any():
                cause = "an attention's mask is not causal, sliding or chunked, or it adds a bias"
                raise refusal(self._node, cause)
            if not np.allclose(weights, wanted, rtol=0, atol=1e-5 * (1 + 5 * spread)):
                guess = "it may add a bias or a sink, be linear, or divide by their sum later"
                raise refusal(self._node, f"an attention's weights are no plain softmax: {guess}")
