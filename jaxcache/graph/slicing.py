"""Opening up what is too large to hold: state becomes blocks of rows, and scans become steps.

An elementwise update of a large leaf then runs block by block, and what a scan stacks for its
backward pass is one ordinary value for each layer. Nothing here depends on where arrays lie.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jaxcache.graph import blocks, ops
from jaxcache.graph.control import branch_for, is_control_flow, split_operands
from jaxcache.graph.graph import (
    Atom,
    Graph,
    Node,
    aval_of,
    from_jaxpr,
    like,
    nbytes,
    pruned,
    renamed,
    splits_of,
    variables,
)
from jaxcache.graph.rows import as_row_read
from jaxcache.graph.splits import applied

# A longer scan is cut into shorter scans. This is above the depth of any model.
_LONGEST_UNROLLED = 256
_LONGEST_CHAIN = 100  # of operations that wait to be asked for, which are made by recursion
# What a scan stacks is put together again if it is this many times smaller than a block.
_SMALL_STACK = 16

Cuts = tuple[int, ...]  # the first row of each block, then the number of rows
Parts = dict[tuple[int, int], Atom]  # blocks, by their first row and their end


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
    slicer = _Slicer(graph, block_bytes, platform)
    atoms: list[Atom] = []
    outputs: list[Assembly | None] = []
    for position, atom in enumerate(slicer.inline(graph, graph.inputs)):
        if position in assembled and isinstance(atom, Var) and (cuts := slicer.output_cuts(atom)):
            atoms += [slicer.rows(atom, *rows) for rows in itertools.pairwise(cuts)]
            outputs.append(Assembly(atom, cuts[:-1]))
        else:
            atoms.append(slicer.whole(atom))
            outputs.append(None)
    result = Graph(graph.inputs, tuple(slicer.nodes), tuple(atoms), slicer.constants)
    return Sliced(pruned(result), tuple(outputs))


class _Slicer:
    """Operations that can run by rows wait until some rows, or the whole, are asked for."""

    def __init__(self, graph: Graph, block_bytes: int, platform: str | None) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Var, Any] = {}
        self._block_bytes, self._platform = block_bytes, platform
        self._inputs = set(graph.inputs)
        self._waiting: dict[Var, tuple[Node, list[int], int]] = {}  # row operands, chain length
        self._stacks: dict[Var, tuple[Cuts, Parts]] = {}  # values that were made in blocks
        self._wholes: dict[Var, Atom] = {}
        self._blocks: dict[tuple[Var, int, int], Atom] = {}
        self._only_rows: dict[Var, Atom] = {}
        # The values that follow row for row from large inputs or from stacks; of those, the ones
        # that are better made in blocks even when they are wanted whole.
        self._cuts = {var: cuts for var in graph.inputs if (cuts := self._cuts_by_size(var))}
        self._from_stacks: set[Var] = set()
        self._from_inputs = set(graph.inputs)

    def inline(self, graph: Graph, inputs: Sequence[Atom]) -> list[Atom]:
        self.constants.update(graph.constants)
        names: dict[Any, Atom] = dict(zip(graph.inputs, inputs, strict=True))

        for node in graph.nodes:
            results = self._add(applied(node, renamed(names, node.inputs)))
            names.update(zip(node.outputs, results, strict=True))
        return list(renamed(names, graph.outputs))

    def output_cuts(self, var: Var) -> Cuts | None:
        if var in self._waiting or var in self._stacks or var in self._inputs:
            return self._cuts.get(var) or self._cuts_by_size(var)
        return None

    def whole(self, atom: Atom) -> Atom:
        if not isinstance(atom, Var) or not (atom in self._waiting or atom in self._stacks):
            return atom
        if atom not in self._wholes:
            if atom in self._from_stacks or (atom in self._from_inputs and atom in self._cuts):
                self._wholes[atom] = self._joined(atom, self._cuts[atom])
            else:
                self._wholes[atom] = self._emit_whole(self._waiting[atom][0])[0]
        return self._wholes[atom]

    def rows(self, atom: Atom, start: int, stop: int) -> Atom:
        if not isinstance(atom, Var):
            return self._call(blocks.take_rows, (start, stop), atom)
        if (key := (atom, start, stop)) in self._blocks:
            return self._blocks[key]
        if atom in self._stacks:
            block = self._rows_of_stack(atom, start, stop)
        elif atom in self._waiting and (atom not in self._wholes or atom in self._from_inputs):
            node, aligned, _ = self._waiting[atom]
            inputs = [
                self.rows(operand, start, stop) if i in aligned else self.whole(operand)
                for i, operand in enumerate(node.inputs)
            ]
            block = like(atom, rows=stop - start)
            self.nodes.append(Node(blocks.on_rows(node.eqn, stop - start), tuple(inputs), (block,)))
        else:
            block = self._call(blocks.take_rows, (start, stop), self.whole(atom))
        self._blocks[key] = block
        return block

    def _add(self, node: Node) -> Sequence[Atom]:
        if node.op == "remat2":  # Stages keep its recomputation apart from the first run.
            return self.inline(node.bodies[0], node.inputs)
        # Differentiated, a choice by platform hands its backward pass copies of all its operands.
        if node.op == "cond" and (branch := branch_for(node, self._platform)):
            return self.inline(branch, node.inputs[1:])
        if is_control_flow(node):
            if node.op == "scan" and (count := self._steps_per_block(node)):
                return self._scan(node, count)
            if node.op == "cond" and self._is_large(node.outputs) and _can_run_unasked(node):
                return self._select(node)
        if node.op in ("pad", "add_any", "stack") and (parts := self._stacked_parts(node)):
            return [self._stack(node.outputs[0], parts)]
        first = node.inputs[0] if node.inputs else None
        if isinstance(first, Var) and first in self._cuts:
            if node.op in blocks.COMBINATIONS and 0 in node.params["axes"]:
                return [self._reduce(node, first)]
            if node.op == "unstack" and node.params["axis"] == 0:
                return [self._row(self.rows(first, i, i + 1)) for i in range(len(node.outputs))]
            if node.op == "slice" and (read := as_row_read(node)) and isinstance(read.start, int):
                block = self.rows(first, read.start, read.start + aval_of(read.rows).shape[0])
                return self._emit(applied(read.rest[0], (block,))) if read.rest else [block]
        if all(var in self._from_inputs for var in node.reads) and node.op not in ops.CONTRACTIONS:
            self._from_inputs.update(node.outputs)
        return self._wait(node) or self._emit_whole(node)

    def _wait(self, node: Node) -> list[Atom]:
        """The result of `node`, if that is worth making by rows."""
        # What is made from arguments alone costs nothing to put off, whatever its size.
        is_free = bool(node.outputs) and node.outputs[0] in self._from_inputs
        if not (
            is_free or self._is_large(node.outputs) or any(v in self._cuts for v in node.reads)
        ):
            return []
        if (aligned := blocks.row_operands(node)) is None or splits_of(node.outputs[0])[0]:
            return []
        result, operands = node.outputs[0], variables(node.inputs[i] for i in aligned)
        chain = 1 + max((self._waiting[v][2] for v in node.reads if v in self._waiting), default=0)
        if chain > _LONGEST_CHAIN:
            return []
        self._waiting[result] = node, aligned, chain
        if known := [self._cuts[var] for var in operands if var in self._cuts]:
            if self._is_small(result):
                return [self._joined(result, max(known, key=len))]
            self._cuts[result] = max(known, key=len)
        if not self._from_stacks.isdisjoint(operands):
            self._from_stacks.add(result)
        return [result]

    def _stacked_parts(self, node: Node) -> Parts | None:
        """The rows that are not zero, if `node` builds the gradient of `w[i]` or `unstack(w)`."""
        if not self._is_large(node.outputs) or any(splits_of(node.outputs[0])[:1]):
            return None
        if node.op == "stack":
            rows = enumerate(node.inputs if node.params["axis"] == 0 else ())
            return {(i, i + 1): self._as_block(row) for i, row in rows}
        if node.op == "pad":
            block, span = node.inputs[0], blocks.padded_span(node)
            return None if span is None else {span: self.whole(block)}
        if not all(isinstance(var, Var) and var in self._stacks for var in node.inputs):
            return None
        a, b = (self._stacks[var][1] for var in variables(node.inputs))
        return a | b if all(x[1] <= y[0] or y[1] <= x[0] for x in a for y in b) else None

    def _stack(self, var: Var, parts: Parts) -> Var:
        """Makes `var` a value that exists only as `parts`, with zeros between them."""
        cuts = tuple(sorted({0, aval_of(var).shape[0], *itertools.chain(*parts)}))
        self._stacks[var], self._cuts[var] = (cuts, parts), cuts
        self._blocks.update(((var, *span), block) for span, block in parts.items())
        self._from_stacks.add(var)
        return var

    def _reduce(self, node: Node, operand: Var) -> Atom:
        partials = [
            self._emit(applied(node, (self.rows(operand, *rows),)))[0]
            for rows in itertools.pairwise(self._cuts[operand])
        ]
        return self._call(blocks.combine, (node.op,), *partials)

    def _select(self, node: Node) -> list[Atom]:
        """Runs every branch, and chooses value by value."""
        index, *operands = node.inputs
        branches = [self.inline(body, operands) for body in node.bodies]
        return [
            cases[0]
            if all(case is cases[0] for case in cases)
            else self.inline(
                _traced(jax.lax.select_n, (), *map(aval_of, (index, *cases))), (index, *cases)
            )[0]
            for cases in zip(*branches, strict=True)
        ]

    def _steps_per_block(self, node: Node) -> int:
        """Zero leaves the scan as it is."""
        length = node.params["length"]
        _, carried, stacked = split_operands(node, node.inputs)
        stacks = [*stacked, *node.outputs[len(carried) :]]
        if length < 1 or any(splits_of(atom)[0] for atom in stacks):
            return 0
        if length <= _LONGEST_UNROLLED:
            from_stacks = not self._from_stacks.isdisjoint(node.reads)
            # One that carries a single large value gains nothing by being unrolled.
            carries_state = sum(map(self._is_large, zip(carried))) > 1
            return int(self._is_large(stacks) or from_stacks or carries_state)
        if not self._is_large(stacks):
            return 0
        fitting = self._block_bytes * length // sum(map(nbytes, stacks))
        return max(fitting, -(-length // _LONGEST_UNROLLED))

    def _scan(self, node: Node, count: int) -> list[Atom]:
        (fixed,), carried, stacked = split_operands(node, node.inputs)
        length, stacks = node.params["length"], list(node.outputs[len(carried) :])
        spans = list(itertools.pairwise((*range(0, length, count), length)))
        parts: list[Parts] = [{} for _ in stacks]
        for start, stop in reversed(spans) if node.params["reverse"] else spans:
            taken = [self.rows(atom, start, stop) for atom in stacked]
            if count == 1:
                results = self.inline(node.bodies[0], [*fixed, *carried, *map(self._row, taken)])
                made = [self._as_block(row) for row in results[len(carried) :]]
            else:
                inputs = (*map(self.whole, (*fixed, *carried)), *taken)
                outputs = [*map(like, node.outputs[: len(carried)])]
                outputs += [like(var, rows=stop - start) for var in stacks]
                eqn = blocks.on_rows(node.eqn, stop - start)
                results = self._emit(Node(eqn, inputs, tuple(outputs), node.bodies))
                made = results[len(carried) :]
            carried = results[: len(carried)]
            for own, block in zip(parts, made, strict=True):
                own[start, stop] = block
        stacks = list(map(self._stack, stacks, parts))
        return [*carried, *(self.whole(var) if self._is_small(var) else var for var in stacks)]

    def _rows_of_stack(self, stack: Var, start: int, stop: int) -> Atom:
        (cuts, parts), pieces = self._stacks[stack], []
        for low, high in itertools.pairwise(cuts[bisect.bisect(cuts, start) - 1 :]):
            if low >= stop:
                break
            first, end = max(start, low) - low, min(stop, high) - low
            if (part := parts.get((low, high))) is None:
                part = self._call(blocks.zero_rows, (end - first,), next(iter(parts.values())))
            elif end - first < high - low:
                part = self._call(blocks.take_rows, (first, end), part)
            pieces.append(part)
        return self._call(blocks.join_rows, (), *pieces)

    def _joined(self, var: Var, cuts: Cuts) -> Atom:
        return self._call(
            blocks.join_rows, (), *(self.rows(var, *r) for r in itertools.pairwise(cuts))
        )

    def _row(self, block: Atom) -> Atom:
        assert isinstance(block, Var)
        if block not in self._only_rows:
            self._only_rows[block] = self._call(blocks.only_row, (), block)
        return self._only_rows[block]

    def _as_block(self, row: Atom) -> Atom:
        block = self._call(blocks.as_block, (), self.whole(row))
        assert isinstance(block, Var)
        self._only_rows[block] = row
        return block

    def _call(self, fn: Callable[..., Any], static: tuple[Any, ...], *inputs: Atom) -> Atom:
        graph = _traced(fn, static, *map(aval_of, inputs))
        values: dict[Any, Atom] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = renamed(values, node.inputs)
            values.update(zip(node.outputs, self._emit(applied(node, operands)), strict=True))
        return values[graph.outputs[0]]

    def _emit_whole(self, node: Node) -> list[Atom]:
        return self._emit(
            Node(node.eqn, tuple(map(self.whole, node.inputs)), node.outputs, node.bodies)
        )

    def _emit(self, node: Node) -> list[Atom]:
        self.nodes.append(node)
        return list(node.outputs)

    def _is_large(self, atoms: Iterable[Atom]) -> bool:
        return sum(map(nbytes, atoms)) > self._block_bytes

    def _is_small(self, var: Var) -> bool:
        return nbytes(var) * _SMALL_STACK <= self._block_bytes

    def _cuts_by_size(self, var: Var) -> Cuts | None:
        shape = getattr(var.aval, "shape", ())
        if not self._is_large([var]) or not shape or shape[0] < 2 or splits_of(var)[0]:
            return None
        count = -(-nbytes(var) // self._block_bytes)
        return (*range(0, shape[0], -(-shape[0] // count)), shape[0])


@functools.lru_cache(8192)
def _traced(fn: Callable[..., Any], static: tuple[Any, ...], *avals: Any) -> Graph:
    return from_jaxpr(jax.make_jaxpr(functools.partial(fn, *static))(*avals))


def _can_run_unasked(node: Node) -> bool:
    """Whether running `node` when it was not called for does nothing but take time."""
    inner = (each for body in node.bodies for each in body.nodes)
    is_risky = node.op == "while" or node.op in ops.FOREIGN or node.eqn.effects
    return not is_risky and all(map(_can_run_unasked, inner))
