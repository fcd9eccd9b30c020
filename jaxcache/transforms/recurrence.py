"""Scans along the tokens, such as a selective state space's, whose carry goes into the cache."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxcache import kv
from jaxcache.graph.control import split_operands
from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of, variables
from jaxcache.transforms.associative import as_plain_scans
from jaxcache.transforms.axes import Place, Places, Sizes, sizes_in
from jaxcache.transforms.flow import Flow
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.resizing import resized
from jaxcache.transforms.stateful import Level, Stateful, levels_in, spare_of

_FIRST = Place(True, 0)


class Recurrence(NamedTuple):
    """The operation of a forward scan whose last carry is not used. It gives what that stacks."""

    scan: Node
    places: list[Places]

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.scan.apply(args)[-len(self.places) :]


@dataclasses.dataclass(frozen=True, eq=False)
class Recur(Stateful):
    """Takes the operands of a scan. Its carries lie end to end in one array."""

    body: Graph  # for one row
    levels: tuple[Level, ...]
    fixed: int
    carried: tuple[Any, ...]  # types

    @property
    def dtype(self) -> Any:
        return jnp.result_type(jnp.float32, *(aval.dtype for aval in self.carried))

    def init(self, batch: int, max_length: int, kind: Any) -> Any:
        shape = (sum(aval.size for aval in self.carried),)
        return kv.Recurrent(spare_of(kind)).init(batch, shape, self.dtype)

    def __call__(self, layer: Any, step: kv.Step, *args: Any) -> Any:
        count, end = len(self.carried), self.fixed + len(self.carried)
        cuts = list(itertools.accumulate(aval.size for aval in self.carried[:-1]))

        def packed(carries: Sequence[Any]) -> jax.Array:
            flat = [jnp.ravel(x).astype(self.dtype) for x in carries]
            return jnp.concatenate(flat) if flat else jnp.zeros(0, self.dtype)

        def update(fixed: Any, state: Any, stacked: Any) -> Any:
            pairs = zip(jnp.split(state, cuts), self.carried, strict=False)
            carries = [x.reshape(aval.shape).astype(aval.dtype) for x, aval in pairs]
            results = self.body(*fixed, *carries, *(x[0] for x in stacked), np.zeros(1, np.int32))
            return packed(results[:count]), [jnp.asarray(y)[None] for y in results[count:]]

        of_fixed = tuple(0 if level else None for level in self.levels[: self.fixed])
        each = functools.partial(jax.vmap(update, (of_fixed, 0, 0)), args[: self.fixed])
        initial = jax.vmap(packed, axis_size=len(step.positions))(args[self.fixed : end])
        return kv.recur(layer, each, initial, args[end:], step)


def match_recurrences(graph: Graph, module: Module) -> tuple[Graph, Info]:
    graph, sizes = as_plain_scans(graph, module.sizes), module.sizes
    if not any(node.op == "scan" for node in graph.nodes):
        return graph, Info.of(0)
    flow = Flow(graph, sizes)
    used = {*variables(graph.outputs), *(var for node in graph.nodes for var in node.reads)}

    def match(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "scan" or node.params["length"] != sizes.tokens or node.params["reverse"]:
            return None
        count = len(split_operands(node, node.inputs).carried)
        last, stacks = node.outputs[:count], node.outputs[count:]
        if not used.isdisjoint(last) or (places := _stacked_places(node, flow, sizes)) is None:
            return None
        avals = (var.aval for var in stacks)
        return [*last, *editor.custom("recurrence", Recurrence(node, places), node.inputs, avals)]

    graph, count = rewrite(graph, match)
    return graph, Info.of(count)


def insert_recurrences(graph: Graph, module: Module) -> tuple[Graph, Info]:
    levels = levels_in(graph)

    def insert(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "recurrence":
            return None
        scan = node.params["operation"].scan
        (fixed,), carried, stacked = split_operands(scan, node.inputs)
        own = [levels.get(x, Level.ONCE) if isinstance(x, Var) else Level.ONCE for x in fixed]
        own += [Level.ROW] * len(carried) + [Level.TOKEN] * len(stacked)
        body = resized(scan.bodies[0], module.sizes, 1)
        recur = Recur(body, tuple(own), len(fixed), tuple(map(aval_of, carried)))
        return editor.custom("recur", recur, node.inputs, map(aval_of, node.outputs))

    graph, count = rewrite(graph, insert)
    return graph, Info.of(count)


def _stacked_places(scan: Node, flow: Flow, sizes: Sizes) -> list[Places] | None:
    """None unless each step sees one token, and keeps the rows apart."""
    body = scan.bodies[0]
    (fixed,), carried, stacked = split_operands(scan, [flow[atom] for atom in scan.inputs])
    stacked = [frozenset(x._replace(axis=x.axis - 1) for x in own - {_FIRST}) for own in stacked]
    if any(size and size % sizes.tokens == 0 for size in sizes_in(body)):
        return None
    while True:  # A carry that starts as zeros differs between rows from the second step on.
        inner = Flow(body, sizes, dict(zip(body.inputs, [*fixed, *carried, *stacked], strict=True)))
        if fault := inner.fault():
            raise fault
        made = [inner[atom] for atom in body.outputs]
        if all(new <= old for old, new in zip(carried, made, strict=False)):
            break
        carried = [old | new for old, new in zip(carried, made, strict=False)]
    return [
        frozenset([_FIRST, *(x._replace(axis=x.axis + 1) for x in own)])
        for own in made[len(carried) :]
    ]
