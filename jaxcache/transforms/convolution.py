"""Causal convolutions and token shifts, as sums of a value that is delayed by a few tokens."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxcache import kv
from jaxcache.graph.editing import Ancestry, Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.kv.cache import with_faults_shown
from jaxcache.kv.state import delayed
from jaxcache.transforms import axes
from jaxcache.transforms.axes import Place
from jaxcache.transforms.flow import Flow
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.stateful import Level, Stateful, spare_of

_SHIFTS = ("concatenate", "conv_general_dilated", "pad", "slice")


class Delay(NamedTuple):
    """The operation that moves a value so many `tokens` later, with zeros before it."""

    tokens: int
    axis: int

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        amounts = [
            (self.tokens, -self.tokens, 0) if i == self.axis else (0, 0, 0) for i in range(x.ndim)
        ]
        return [lax.pad(x, jnp.zeros((), x.dtype), amounts)]


@dataclasses.dataclass(frozen=True)
class History(Stateful):
    """Gives its operand as it was 0 to `width - 1` tokens ago."""

    width: int
    channels: int
    dtype: Any
    levels = (Level.TOKEN,)

    def init(self, batch: int, max_length: int, kind: Any) -> Any:
        return kv.Convolution(self.width, spare_of(kind)).init(batch, self.channels, self.dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, layer: Any, step: kv.Step, x: Any) -> Any:
        taps, layer = delayed(layer, x.reshape(*x.shape[:2], -1), self.width, step)
        return with_faults_shown([tap.reshape(x.shape) for tap in taps], layer), layer


def match_convolutions(graph: Graph, module: Module) -> tuple[Graph, Info]:
    flow, ancestry, length = Flow(graph, module.sizes), Ancestry(graph), module.sizes.tokens

    def match(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op not in _SHIFTS or node.outputs[0] not in flow.data:
            return None
        result = aval_of(node.outputs[0])
        if result.shape.count(length) != 1 or not jnp.issubdtype(result.dtype, jnp.floating):
            return None
        axis, spans = result.shape.index(length), _Spans(editor, ancestry, flow, length)
        if node.op != "conv_general_dilated" and axis in axes.links(node)[0]:
            return None
        try:
            return [spans.made(spans.through(node, axis, 0), axis)]
        except _NotCausal:
            return None

    graph, count = rewrite(graph, match)
    return graph, Info.of(count)


def insert_convolutions(graph: Graph, module: Module) -> tuple[Graph, Info]:
    """The delays of one value share one layer of the cache."""
    longest: dict[Any, int] = {}
    for node in graph.nodes:
        if node.op == "delay":
            source, tokens = node.inputs[0], node.params["operation"].tokens
            longest[source] = max(longest.get(source, 0), tokens)
    taps: dict[Any, Sequence[Atom]] = {}

    def insert(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "delay":
            return None
        if (source := node.inputs[0]) not in taps:
            aval, width = aval_of(source), longest[source] + 1
            history = History(width, aval.size, jnp.promote_types(aval.dtype, jnp.float32))
            taps[source] = editor.custom("history", history, [source], [aval] * width)
        return [taps[source][node.params["operation"].tokens]]

    return rewrite(graph, insert)[0], Info.of(len(taps))


class _NotCausal(Exception):
    pass


class _Span(NamedTuple):
    value: Atom
    delay: int


class _Spans:
    """Rewrites `x[start : start + length]` along an axis that padding has made longer or shorter.

    Before its start, a value counts as zeros.
    """

    def __init__(self, editor: Editor, ancestry: Ancestry, flow: Flow, length: int) -> None:
        self._editor, self._ancestry, self._flow, self._length = editor, ancestry, flow, length

    def made(self, span: _Span, axis: int) -> Atom:
        if not span.delay:
            return span.value
        delay = Delay(span.delay, axis)
        return self._editor.custom("delay", delay, [span.value], [span.value.aval])[0]

    def of(self, atom: Atom, axis: int, start: int) -> _Span:
        size, node = aval_of(atom).shape[axis], self._ancestry.maker(atom)
        _require(start + self._length <= size)
        if size == self._length and Place(True, axis) in self._flow[atom]:
            return _Span(atom, -start)
        _require(node is not None)
        return self.through(node, axis, start)  # type: ignore[arg-type]

    def through(self, node: Node, axis: int, start: int) -> _Span:
        first, params, result = node.inputs[0], node.params, aval_of(node.outputs[0])
        if node.op in ("concatenate", "pad", "slice"):
            _require(all(i == axis or i in axes.links(node)[0] for i in range(result.ndim)))
        if node.op == "pad":
            before, _, between = params["padding_config"][axis]
            _require(self._is_zero(node.inputs[1]) and not between and (before >= 0 or start >= 0))
            return self.of(first, axis, start - before)
        if node.op == "concatenate":
            _require(all(map(self._is_zero, node.inputs[:-1])))
            before = result.shape[axis] - aval_of(node.inputs[-1]).shape[axis]
            return self.of(node.inputs[-1], axis, start - before)
        if node.op == "slice":
            skipped, strides = params["start_indices"][axis], params["strides"] or ()
            _require(set(strides) <= {1} and (start >= 0 or not skipped))
            return self.of(first, axis, start + skipped)
        if node.op in ("transpose", "convert_element_type"):
            span = self.of(first, axes.links(node)[0].index(axis), start)
            return span._replace(value=self._editor.again(node, span.value)[0])
        _require(start >= 0)
        if node.op == "conv_general_dilated":
            return _Span(self._convolved(node, axis, start), 0)
        if node.op == "broadcast_in_dim":
            dims = params["broadcast_dimensions"]
            _require(axis not in dims or aval_of(first).shape[dims.index(axis)] == 1)
            shape = (*result.shape[:axis], self._length, *result.shape[axis + 1 :])
            return _Span(
                self._editor.call(lambda x: lax.broadcast_in_dim(x, shape, dims), first)[0], 0
            )
        _require(node.op in axes.ELEMENTWISE)
        operands = [
            x
            if aval_of(x).shape[axis : axis + 1] in ((), (1,))
            else self.made(self.of(x, axis, start), axis)
            for x in node.inputs
        ]
        return _Span(self._editor.again(node, *operands)[0], 0)

    def _convolved(self, node: Node, axis: int, start: int) -> Atom:
        params, (x, kernel) = node.params, node.inputs
        numbers = params["dimension_numbers"]
        steps = *params["window_strides"], *params["lhs_dilation"], params["batch_group_count"]
        _require(numbers.out_spec[2:] == (axis,) and set(steps) == {1} and not self._flow[kernel])
        (before, _), along = params["padding"][0], numbers.lhs_spec[2]
        offsets = range(aval_of(kernel).shape[numbers.rhs_spec[2]])
        starts = (start - before + i * params["rhs_dilation"][0] for i in offsets)
        taps = [self.made(self.of(x, along, first), along) for first in starts]
        return self._editor.call(functools.partial(_sum_of_taps, node), kernel, *taps)[0]

    def _is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return bool(atom.val == 0)
        node = self._ancestry.maker(atom)
        is_copy = node is not None and node.op in (
            "broadcast_in_dim",
            "convert_element_type",
            "slice",
        )
        return is_copy and self._is_zero(node.inputs[0])  # type: ignore[union-attr]


def _require(condition: object) -> None:
    if not condition:
        raise _NotCausal


def _sum_of_taps(node: Node, kernel: jax.Array, *taps: jax.Array) -> jax.Array:
    numbers, groups = node.params["dimension_numbers"], node.params["feature_group_count"]
    dtype = aval_of(node.outputs[0]).dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    kernel = kernel.transpose(numbers.rhs_spec).astype(wide)
    kernel = kernel.reshape(groups, -1, *kernel.shape[1:])  # [group, out, in, tap]
    x = jnp.stack([tap.transpose(numbers.lhs_spec).astype(wide) for tap in taps], axis=-1)
    x = x.reshape(len(x), groups, -1, *x.shape[2:])  # [row, group, in, token, tap]
    if kernel.shape[1:3] == (1, 1):
        out = (x * kernel).sum(axis=-1)
    else:
        out = jnp.einsum("ngitk,goik->ngot", x, kernel, precision=node.params["precision"])
    out = out.reshape(len(x), -1, out.shape[-1]).astype(dtype)
    return jnp.moveaxis(out, range(3), numbers.out_spec)
