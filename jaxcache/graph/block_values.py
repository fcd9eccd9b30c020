"""The values of a graph that is being sliced, each to be had whole or by its rows."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from jaxcache.graph import blocks, ops
from jaxcache.graph.graph import (
    Atom,
    Graph,
    Node,
    aval_of,
    from_jaxpr,
    like,
    nbytes,
    renamed,
    splits_of,
    variables,
)
from jaxcache.graph.splits import applied

_LONGEST_CHAIN = 100  # of operations that wait to be asked for, which are made by recursion
# What a scan stacks is put together again if it is this many times smaller than a block.
_SMALL_STACK = 16

Cuts = tuple[int, ...]  # the first row of each block, then the number of rows
Parts = dict[tuple[int, int], Atom]  # blocks, by their first row and their end


class BlockValues:
    """Operations that can run by rows wait until some rows, or the whole, are asked for.

    `nodes` are those that have been emitted so far, in running order.
    """

    def __init__(self, inputs: Sequence[Var], block_bytes: int) -> None:
        self.nodes: list[Node] = []
        self.block_bytes = block_bytes
        self._inputs = set(inputs)
        self._waiting: dict[Var, tuple[Node, list[int], int]] = {}  # row operands, chain length
        self._stacks: dict[Var, tuple[Cuts, Parts]] = {}  # values that were made in blocks
        self._wholes: dict[Var, Atom] = {}
        self._blocks: dict[tuple[Var, int, int], Atom] = {}
        self._only_rows: dict[Var, Atom] = {}
        # The values that follow row for row from large inputs or from stacks; of those, the ones
        # that are better made in blocks even when they are wanted whole.
        self.cuts = {var: cuts for var in inputs if (cuts := self._cuts_by_size(var))}
        self.from_stacks: set[Var] = set()
        self._from_inputs = set(inputs)

    def add(self, node: Node) -> list[Atom]:
        """The results of `node`, which waits if it can."""
        if all(var in self._from_inputs for var in node.reads) and node.op not in ops.CONTRACTIONS:
            self._from_inputs.update(node.outputs)
        return self._wait(node) or self._emit_whole(node)

    def output_cuts(self, var: Var) -> Cuts | None:
        if var in self._waiting or var in self._stacks or var in self._inputs:
            return self.cuts.get(var) or self._cuts_by_size(var)
        return None

    def whole(self, atom: Atom) -> Atom:
        if not isinstance(atom, Var) or not (atom in self._waiting or atom in self._stacks):
            return atom
        if atom not in self._wholes:
            if atom in self.from_stacks or (atom in self._from_inputs and atom in self.cuts):
                self._wholes[atom] = self._joined(atom, self.cuts[atom])
            else:
                self._wholes[atom] = self._emit_whole(self._waiting[atom][0])[0]
        return self._wholes[atom]

    def rows(self, atom: Atom, start: int, stop: int) -> Atom:
        if not isinstance(atom, Var):
            return self.call(blocks.take_rows, (start, stop), atom)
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
            block = self.call(blocks.take_rows, (start, stop), self.whole(atom))
        self._blocks[key] = block
        return block

    def stack(self, var: Var, parts: Parts) -> Var:
        """Makes `var` a value that exists only as `parts`, with zeros between them."""
        cuts = tuple(sorted({0, aval_of(var).shape[0], *itertools.chain(*parts)}))
        self._stacks[var], self.cuts[var] = (cuts, parts), cuts
        self._blocks.update(((var, *span), block) for span, block in parts.items())
        self.from_stacks.add(var)
        return var

    def parts_of(self, atom: Atom) -> Parts | None:
        """The blocks that `atom` exists as, if `stack` made it."""
        return self._stacks[atom][1] if isinstance(atom, Var) and atom in self._stacks else None

    def row(self, block: Atom) -> Atom:
        assert isinstance(block, Var)
        if block not in self._only_rows:
            self._only_rows[block] = self.call(blocks.only_row, (), block)
        return self._only_rows[block]

    def as_block(self, row: Atom) -> Atom:
        block = self.call(blocks.as_block, (), self.whole(row))
        assert isinstance(block, Var)
        self._only_rows[block] = row
        return block

    def call(self, fn: Callable[..., Any], static: tuple[Any, ...], *inputs: Atom) -> Atom:
        """Emits `fn(*static, *inputs)`, on operands that do not wait."""
        graph = traced(fn, static, *map(aval_of, inputs))
        values: dict[Any, Atom] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = renamed(values, node.inputs)
            values.update(zip(node.outputs, self.emit(applied(node, operands)), strict=True))
        return values[graph.outputs[0]]

    def emit(self, node: Node) -> list[Atom]:
        self.nodes.append(node)
        return list(node.outputs)

    def is_large(self, atoms: Iterable[Atom]) -> bool:
        return sum(map(nbytes, atoms)) > self.block_bytes

    def is_small(self, var: Var) -> bool:
        return nbytes(var) * _SMALL_STACK <= self.block_bytes

    def _wait(self, node: Node) -> list[Atom]:
        """The result of `node`, if that is worth making by rows."""
        # What is made from arguments alone costs nothing to put off, whatever its size.
        is_free = bool(node.outputs) and node.outputs[0] in self._from_inputs
        if not (is_free or self.is_large(node.outputs) or any(v in self.cuts for v in node.reads)):
            return []
        if (aligned := blocks.row_operands(node)) is None or splits_of(node.outputs[0])[0]:
            return []
        result, operands = node.outputs[0], variables(node.inputs[i] for i in aligned)
        chain = 1 + max((self._waiting[v][2] for v in node.reads if v in self._waiting), default=0)
        if chain > _LONGEST_CHAIN:
            return []
        self._waiting[result] = node, aligned, chain
        if known := [self.cuts[var] for var in operands if var in self.cuts]:
            if self.is_small(result):
                return [self._joined(result, max(known, key=len))]
            self.cuts[result] = max(known, key=len)
        if not self.from_stacks.isdisjoint(operands):
            self.from_stacks.add(result)
        return [result]

    def _rows_of_stack(self, stack: Var, start: int, stop: int) -> Atom:
        (cuts, parts), pieces = self._stacks[stack], []
        for low, high in itertools.pairwise(cuts[bisect.bisect(cuts, start) - 1 :]):
            if low >= stop:
                break
            first, end = max(start, low) - low, min(stop, high) - low
            if (part := parts.get((low, high))) is None:
                part = self.call(blocks.zero_rows, (end - first,), next(iter(parts.values())))
            elif end - first < high - low:
                part = self.call(blocks.take_rows, (first, end), part)
            pieces.append(part)
        return self.call(blocks.join_rows, (), *pieces)

    def _joined(self, var: Var, cuts: Cuts) -> Atom:
        return self.call(
            blocks.join_rows, (), *(self.rows(var, *r) for r in itertools.pairwise(cuts))
        )

    def _emit_whole(self, node: Node) -> list[Atom]:
        return self.emit(
            Node(node.eqn, tuple(map(self.whole, node.inputs)), node.outputs, node.bodies)
        )

    def _cuts_by_size(self, var: Var) -> Cuts | None:
        shape = getattr(var.aval, "shape", ())
        if not self.is_large([var]) or not shape or shape[0] < 2 or splits_of(var)[0]:
            return None
        count = -(-nbytes(var) // self.block_bytes)
        return (*range(0, shape[0], -(-shape[0] // count)), shape[0])


@functools.lru_cache(8192)
def traced(fn: Callable[..., Any], static: tuple[Any, ...], *avals: Any) -> Graph:
    return from_jaxpr(jax.make_jaxpr(functools.partial(fn, *static))(*avals))
