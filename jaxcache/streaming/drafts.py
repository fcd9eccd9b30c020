"""A stage while it is being filled: what it holds so far, and what more it has room for."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxcache.graph import ops
from jaxcache.graph.graph import Node, aval_of, nbytes
from jaxcache.streaming.schedule import Fetch, Schedule


class Step(NamedTuple):
    """Nodes that stay together, what they need fetched, and the bytes that they send away."""

    nodes: list[Node]
    fetches: list[Fetch]
    leaving: int = 0


@dataclasses.dataclass(eq=False)
class Draft:
    steps: list[Step] = dataclasses.field(default_factory=list)
    bodies: tuple[Schedule, ...] = ()
    fetches: dict[Var, Fetch] = dataclasses.field(default_factory=dict)
    moved_bytes: int = 0
    leaving_bytes: int = 0
    largest_move: int = 0  # of one step
    largest_way: int = 0  # of one step, in one direction
    product_bytes: int = 0

    def cost(self, step: Step) -> int:
        new = (fetch.target for fetch in step.fetches if fetch.target not in self.fetches)
        return step.leaving + sum(map(nbytes, new))

    def has_room(self, step: Step, stage_bytes: int) -> bool:
        return _takes(self.moved_bytes, self.cost(step), stage_bytes, self.largest_move)

    def has_room_each_way(self, step: Step, limit: int) -> bool:
        """The link carries both ways at once, so a stage that does both wastes least."""
        fetched, more = self.moved_bytes - self.leaving_bytes, self.cost(step) - step.leaving
        ways = (fetched, more), (self.leaving_bytes, step.leaving)
        return all(_takes(held, size, limit, self.largest_way) for held, size in ways)

    def append(self, step: Step) -> None:
        self.steps.append(step)
        if step.fetches or step.leaving:
            size = self.cost(step)
            self.fetches.update((fetch.target, fetch) for fetch in step.fetches)
            self.moved_bytes += size
            self.leaving_bytes += step.leaving
            self.largest_move = max(self.largest_move, size)
            self.largest_way = max(self.largest_way, size - step.leaving, step.leaving)
        if step.nodes[0].op in ops.CONTRACTIONS:
            self.product_bytes += nbytes(step.nodes[0].outputs[0])


def _takes(held: int, size: int, limit: int, largest: int) -> bool:
    # A bias or a scale joins its matrix, however fine the grain.
    return not size or held + size <= max(limit, max(size, largest) * 17 // 16)


class Overwrites:
    """Which arrays can take their new rows in place, going by the drafts as they are now."""

    def __init__(self, drafts: list[Draft]) -> None:
        self._numbers = {draft: number for number, draft in enumerate(drafts)}
        self._reads = _reads_by_stage(drafts)

    def is_safe(self, base: Var, writes: list[tuple[Draft, range]]) -> bool:
        """Whether no row of `base` is read after the stage that makes its new value."""
        written = [-1] * aval_of(base).shape[0]
        for draft, own in writes:
            if draft not in self._numbers:
                return False
            written[own.start : own.stop] = [self._numbers[draft]] * len(own)
        return all(
            number <= min(written[rows.start : rows.stop] if rows else written)
            for number, rows in self._reads.get(base, [])
        )


def _reads_by_stage(drafts: list[Draft]) -> dict[Var, list[tuple[int, range | None]]]:
    """For each variable, the stages that read it and, where that is known, which rows."""
    reads: defaultdict[Var, list[tuple[int, range | None]]] = defaultdict(list)
    for number, draft in enumerate(drafts):
        for source, target, start in draft.fetches.values():
            is_known = isinstance(start, int) and 0 <= start < aval_of(source).shape[0]
            reads[source].append((number, rows_at(start, target) if is_known else None))
        for node in (node for step in draft.steps for node in step.nodes):
            rows = None
            if node.op == "slice" and node.params["start_indices"]:
                rows = range(node.params["start_indices"][0], node.params["limit_indices"][0])
            for var in node.reads:
                reads[var].append((number, rows))
    return reads


def rows_at(start: Any, block: Var) -> range:
    return range(start, start + aval_of(block).shape[0])
