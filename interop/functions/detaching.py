"""`detach` in a form that survives decomposition, which takes it for a plain view.

A detached tensor shares its elements with its source, but not its gradient. Here it becomes a copy,
and a write to either is repeated on the other, which keeps the gradient that it had.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import torch

from interop.aten.registry import Lowering
from interop.functions.interpreter import arguments_of
from interop.functions.regions import inline_regions

_aten = torch.ops.aten


@torch.library.custom_op("jaxcache::with_gradient_of", mutates_args=())
def _with_gradient_of(x: torch.Tensor, other: torch.Tensor | None) -> torch.Tensor:
    return x.clone()


# With the same strides, a later `reshape` is a view exactly if it was one of the source.
_with_gradient_of.register_fake(lambda x, other: x.new_empty_strided(x.shape, x.stride()))
with_gradient_of = torch.ops.jaxcache.with_gradient_of.default


@jax.custom_jvp
def _with_tangent_of(x: jax.Array, other: jax.Array) -> jax.Array:
    return x


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), tangents[1]))
LOWERINGS = {
    with_gradient_of: Lowering(
        lambda x, other: jax.lax.stop_gradient(x) if other is None else _with_tangent_of(x, other)
    )
}


def separate_detached(module: torch.fx.GraphModule) -> None:
    graph = module.graph
    inline_regions(module)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(branch := getattr(module, node.target), torch.fx.GraphModule):
            separate_detached(branch)
    copies = _Copies(graph)
    for time, node, written in copies.writes:
        with graph.inserting_before(node.next):
            for source, target in copies.stale(written, time):
                new = graph.call_function(with_gradient_of, (source, target))
                graph.call_function(_aten.copy_.default, (target, new))
    module.recompile()


class _Copies:
    """Makes each `detach` a copy, and notes which nodes are views of which base."""

    def __init__(self, graph: Any) -> None:
        self.writes: list[tuple[int, Any, Any]] = []
        self._bases: dict[Any, Any] = {}
        self._copies: defaultdict[Any, dict[Any, int]] = defaultdict(dict)  # with when each is made
        self._last_use: defaultdict[Any, int] = defaultdict(int)
        for time, node in enumerate(list(graph.nodes)):
            for operand in node.all_input_nodes:
                self._use(self._bases[operand], time)
            _make_view_out_of_place(node)
            if node.target is _aten.detach.default and not _is_integral(node):
                node.target, node.args = with_gradient_of, (node.args[0], None)
            if node.target is with_gradient_of:
                base, copy = self._bases[node.args[0]], _without_repeats(graph, node)
                self._bases |= {node: copy, copy: copy, copy.args[0]: base}
                self._copies[base][copy] = time
            else:
                viewed = (x for x in node.all_input_nodes if _storages(x) & _storages(node))
                self._bases[node] = self._bases.get(next(viewed, None), node)
                self.writes += [(time, node, x) for x in _written(node)]

    def _use(self, base: Any, time: int) -> None:
        self._last_use[base] = time
        if base.target is with_gradient_of:
            self._use(self._bases[base.args[0]], time)

    def stale(self, written: Any, time: int, origin: Any = None) -> Iterator[tuple[Any, Any]]:
        """After a write, each node that has the new elements, and the one that must take them."""
        base = self._bases[written]
        if base.target is with_gradient_of and base.args[0] is not origin:
            yield base, base.args[0]
            yield from self.stale(base.args[0], time, base)
        for copy, made in self._copies[base].items():
            if copy is not origin and made < time < self._last_use[copy]:
                yield copy.args[0], copy
                yield from self.stale(copy, time, copy.args[0])


def _without_repeats(graph: Any, node: Any) -> Any:
    """An expanded tensor cannot be written, so the copy is made first and expanded afterwards."""
    source, other = node.args
    axes = [i for i, step in enumerate(node.meta["val"].stride()) if type(step) is int and not step]
    if not axes or other is not None:
        return node
    with graph.inserting_before(node):
        part = source
        for axis in axes:
            part = graph.call_function(_aten.slice.Tensor, (part, axis, 0, 1))
        copy = graph.call_function(with_gradient_of, (part, None))
    node.target, node.args = _aten.expand_as.default, (copy, source)
    return copy


def _written(node: Any) -> Iterator[Any]:
    if (schema := getattr(node.target, "_schema", None)) is None:
        return
    given = arguments_of(node)
    # The schemas of the norms do not tell that they update their statistics.
    updates = given.get("training") or given.get("use_input_stats")
    for argument in schema.arguments:
        if argument.is_write or (updates and argument.name.startswith("running_")):
            value = given.get(argument.name)
            yield from filter(None, value if isinstance(value, list | tuple) else [value])


def _make_view_out_of_place(node: Any) -> None:
    """Later uses of the operand of `detach_` or `t_` already name the result."""
    if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
        packet = getattr(_aten, node.target._opname.removesuffix("_"))
        if getattr(view := getattr(packet, node.target._overloadname, None), "is_view", False):
            node.target = view


def _is_integral(node: Any) -> bool:
    return not (node.meta["val"].is_floating_point() or node.meta["val"].is_complex())


def _storages(node: Any) -> set[int]:
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return {x.untyped_storage()._cdata for x in values if isinstance(x, torch.Tensor)}
