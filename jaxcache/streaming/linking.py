"""Making stages of drafts: what each one takes, hands on, stores, and is the last to need."""

from collections.abc import Collection, Mapping, Sequence

import jax
from jax.extend.core import Var

from jaxcache.graph.graph import Graph, Node, variables
from jaxcache.streaming.drafts import Draft
from jaxcache.streaming.schedule import Stage, Store


def link(
    drafts: Sequence[Draft],
    stores: Mapping[Var, Sequence[Store]],
    outputs: Collection[Var],
    *,
    offloaded: Collection[Var],
    spills: Collection[Var],
    lag: bool,
) -> tuple[Stage, ...]:
    """`stores` are by their source. With `lag`, they leave while the next stage computes.

    Of the `offloaded` values, only `spills` are the schedule's own, and so die in it.
    """
    drafts = [draft for draft in drafts if draft.steps]
    nodes_of = [tuple(node for step in draft.steps for node in step.nodes) for draft in drafts]
    stores_of = _stores_by_stage(drafts, nodes_of, stores, lag)
    needed, stages = set(outputs), []
    for draft, nodes, leaving in reversed(list(zip(drafts, nodes_of, stores_of, strict=True))):
        made = dict.fromkeys([var for node in nodes for var in node.outputs])
        read = dict.fromkeys([var for node in nodes for var in node.reads])
        operands = [var for var in read if var not in made and var not in draft.fetches]
        if offloaded and any(isinstance(v.aval, jax.ref.AbstractRef) for v in operands):
            raise TypeError("a jax.Ref cannot be used across stages: pass and return its value")
        results = [var for var in made if var in needed or var in stores or draft.bodies]
        fetches = tuple(draft.fetches.values())
        moved = [var for fetch in fetches for var in variables((fetch.source, fetch.start))]
        used = dict.fromkeys((*operands, *moved, *results, *(store.source for store in leaving)))
        dead = [v for v in used if v not in needed and (v in spills or v not in offloaded)]
        graph = Graph((*operands, *draft.fetches), nodes, tuple(results))
        stages.append(Stage(graph, fetches, tuple(leaving), tuple(dead), draft.bodies))
        needed.update(used)
    return tuple(reversed(stages))


def _stores_by_stage(
    drafts: Sequence[Draft],
    nodes_of: Sequence[Sequence[Node]],
    stores: Mapping[Var, Sequence[Store]],
    lag: bool,
) -> list[list[Store]]:
    stores_of: list[list[Store]] = [[] for _ in drafts]
    for k, nodes in enumerate(nodes_of):
        for store in (s for node in nodes for v in node.outputs for s in stores.get(v, ())):
            waits = lag and _can_wait(store, drafts[k + 1 : k + 3])
            stores_of[k + waits].append(store)
    return stores_of


def _can_wait(store: Store, later: Sequence[Draft]) -> bool:
    """Whether `store` can be left to the first of the two `later` stages."""
    if store.tier == "device" or not later or later[0].bodies:
        return False
    return store.start is not None or not any(
        draft.bodies or any(fetch.source is store.target for fetch in draft.fetches.values())
        for draft in later
    )
