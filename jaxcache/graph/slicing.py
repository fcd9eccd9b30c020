"""Opening up what is too large to hold: state becomes blocks of rows, and scans become steps.

An elementwise update of a large leaf then runs block by block, and what a scan stacks for its
backward pass is one ordinary value for each layer. Nothing here depends on where arrays lie.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jaxcache.graph import blocks, ops
from jaxcache.graph.block_values import BlockValues, Parts, traced
from jaxcache.graph.control import branch_for, is_control_flow, split_operands
from jaxcache.graph.graph import (
    Atom,
    Graph,
    Node,
    aval_of,
    like,
    nbytes,
    pruned,
    renamed,
    splits_of,
)
from jaxcache.graph.rows import as_row_read
from jaxcache.graph.splits import applied

# A longer scan is cut into shorter scans. This is above the depth of any model.
_LONGEST_UNROLLED = 256


class Assembly(NamedTuple):
    """An output that is made in blocks of rows, which are consecutive outputs of the graph."""

    whole: Var
    starts: tuple[int, ...]


class Sliced(NamedTuple):
    graph: Graph
    outputs: tuple[Assembly | None, ...]  # for each output of the function


def slice_graph(
    graph: Graph, block_bytes: int, assembled: Collection[int], platform: str | None
) -> Sliced:
    """`graph` in blocks of about `block_bytes`. The `assembled` outputs may come in blocks too."""
    values = BlockValues(graph.inputs, block_bytes)
    slicer = _Slicer(values, platform)
    atoms: list[Atom] = []
    outputs: list[Assembly | None] = []
    for position, atom in enumerate(slicer.inline(graph, graph.inputs)):
        if position in assembled and isinstance(atom, Var) and (cuts := values.output_cuts(atom)):
            atoms += [values.rows(atom, *rows) for rows in itertools.pairwise(cuts)]
            outputs.append(Assembly(atom, cuts[:-1]))
        else:
            atoms.append(values.whole(atom))
            outputs.append(None)
    result = Graph(graph.inputs, tuple(values.nodes), tuple(atoms), slicer.constants)
    return Sliced(pruned(result), tuple(outputs))


class _Slicer:
    """Opens up control flow, and the operations that make or take apart whole rows."""

    def __init__(self, values: BlockValues, platform: str | None) -> None:
        self.constants: dict[Var, Any] = {}
        self.values, self._platform = values, platform

    def inline(self, graph: Graph, inputs: Sequence[Atom]) -> list[Atom]:
        self.constants.update(graph.constants)
        names: dict[Any, Atom] = dict(zip(graph.inputs, inputs, strict=True))

        for node in graph.nodes:
            results = self._add(applied(node, renamed(names, node.inputs)))
            names.update(zip(node.outputs, results, strict=True))
        return list(renamed(names, graph.outputs))

    def _add(self, node: Node) -> Sequence[Atom]:
        if node.op == "remat2":  # Stages keep its recomputation apart from the first run.
            return self.inline(node.bodies[0], node.inputs)
        # Differentiated, a choice by platform hands its backward pass copies of all its operands.
        if node.op == "cond" and (branch := branch_for(node, self._platform)):
            return self.inline(branch, node.inputs[1:])
        if is_control_flow(node):
            if node.op == "scan" and (count := self._steps_per_block(node)):
                return self._scan(node, count)
            if node.op == "cond" and self.values.is_large(node.outputs) and _can_run_unasked(node):
                return self._select(node)
        if node.op in ("pad", "add_any", "stack") and (parts := self._stacked_parts(node)):
            return [self.values.stack(node.outputs[0], parts)]
        first = node.inputs[0] if node.inputs else None
        if isinstance(first, Var) and first in self.values.cuts:
            if node.op in blocks.COMBINATIONS and 0 in node.params["axes"]:
                return [self._reduce(node, first)]
            if node.op == "unstack" and node.params["axis"] == 0:
                rows = (self.values.rows(first, i, i + 1) for i in range(len(node.outputs)))
                return list(map(self.values.row, rows))
            if node.op == "slice" and (read := as_row_read(node)) and isinstance(read.start, int):
                stop = read.start + aval_of(read.rows).shape[0]
                block = self.values.rows(first, read.start, stop)
                return self.values.emit(applied(read.rest[0], (block,))) if read.rest else [block]
        return self.values.add(node)

    def _stacked_parts(self, node: Node) -> Parts | None:
        """The rows that are not zero, if `node` builds the gradient of `w[i]` or `unstack(w)`."""
        if not self.values.is_large(node.outputs) or any(splits_of(node.outputs[0])[:1]):
            return None
        if node.op == "stack":
            rows = enumerate(node.inputs if node.params["axis"] == 0 else ())
            return {(i, i + 1): self.values.as_block(row) for i, row in rows}
        if node.op == "pad":
            block, span = node.inputs[0], blocks.padded_span(node)
            return None if span is None else {span: self.values.whole(block)}
        a, b = map(self.values.parts_of, node.inputs)
        if a is None or b is None:
            return None
        return a | b if all(x[1] <= y[0] or y[1] <= x[0] for x in a for y in b) else None

    def _reduce(self, node: Node, operand: Var) -> Atom:
        partials = [
            self.values.emit(applied(node, (self.values.rows(operand, *rows),)))[0]
            for rows in itertools.pairwise(self.values.cuts[operand])
        ]
        return self.values.call(blocks.combine, (node.op,), *partials)

    def _select(self, node: Node) -> list[Atom]:
        """Runs every branch, and chooses value by value."""
        index, *operands = node.inputs
        branches = [self.inline(body, operands) for body in node.bodies]
        return [self._choose(index, cases) for cases in zip(*branches, strict=True)]

    def _choose(self, index: Atom, cases: Sequence[Atom]) -> Atom:
        if all(case is cases[0] for case in cases):
            return cases[0]
        inputs = index, *cases
        return self.inline(traced(jax.lax.select_n, (), *map(aval_of, inputs)), inputs)[0]

    def _steps_per_block(self, node: Node) -> int:
        """Zero leaves the scan as it is."""
        length = node.params["length"]
        _, carried, stacked = split_operands(node, node.inputs)
        stacks = [*stacked, *node.outputs[len(carried) :]]
        if length < 1 or any(splits_of(atom)[0] for atom in stacks):
            return 0
        if length <= _LONGEST_UNROLLED:
            from_stacks = not self.values.from_stacks.isdisjoint(node.reads)
            # One that carries a single large value gains nothing by being unrolled.
            carries_state = sum(map(self.values.is_large, zip(carried))) > 1
            return int(self.values.is_large(stacks) or from_stacks or carries_state)
        if not self.values.is_large(stacks):
            return 0
        fitting = self.values.block_bytes * length // sum(map(nbytes, stacks))
        return max(fitting, -(-length // _LONGEST_UNROLLED))

    def _scan(self, node: Node, count: int) -> list[Atom]:
        (fixed,), carried, stacked = split_operands(node, node.inputs)
        length, stacks = node.params["length"], list(node.outputs[len(carried) :])
        spans = list(itertools.pairwise((*range(0, length, count), length)))
        parts: list[Parts] = [{} for _ in stacks]
        for start, stop in reversed(spans) if node.params["reverse"] else spans:
            taken = [self.values.rows(atom, start, stop) for atom in stacked]
            if count == 1:
                rows = map(self.values.row, taken)
                results = self.inline(node.bodies[0], [*fixed, *carried, *rows])
                made = [self.values.as_block(row) for row in results[len(carried) :]]
            else:
                inputs = (*map(self.values.whole, (*fixed, *carried)), *taken)
                outputs = [*map(like, node.outputs[: len(carried)])]
                outputs += [like(var, rows=stop - start) for var in stacks]
                eqn = blocks.on_rows(node.eqn, stop - start)
                results = self.values.emit(Node(eqn, inputs, tuple(outputs), node.bodies))
                made = results[len(carried) :]
            carried = results[: len(carried)]
            for own, block in zip(parts, made, strict=True):
                own[start, stop] = block
        stacks = list(map(self.values.stack, stacks, parts))
        collected = [self.values.whole(v) if self.values.is_small(v) else v for v in stacks]
        return [*carried, *collected]


def _can_run_unasked(node: Node) -> bool:
    """Whether running `node` when it was not called for does nothing but take time."""
    inner = (each for body in node.bodies for each in body.nodes)
    is_risky = node.op == "while" or node.op in ops.FOREIGN or node.eqn.effects
    return not is_risky and all(map(_can_run_unasked, inner))
