"""Tracing a call into a job, and matching its outputs with the arguments that they replace."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxcache.graph.graph import Graph, from_jaxpr
from jaxcache.graph.order import delay_preparation
from jaxcache.memory.tiers import is_host
from jaxcache.streaming import modules
from jaxcache.streaming.arguments import Argument, Arguments, as_traced, unmark


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A function of flat arrays. It returns the result's leaves, then changed NNX variables."""

    jaxpr: Any
    result_tree: Any
    result_ties: tuple[int, ...] | None
    updated: tuple[int, ...]  # the input that each changed variable came in as
    donated: frozenset[int]
    replaces: Mapping[int, int]  # output to input
    out_shardings: tuple[Any, ...]

    @functools.cached_property
    def graph(self) -> Graph:
        return delay_preparation(from_jaxpr(self.jaxpr))

    @property
    def host_outputs(self) -> frozenset[int]:
        return frozenset(i for i, sharding in enumerate(self.out_shardings) if is_host(sharding))


def trace_call(
    fn: Callable[..., Any],
    arguments: Arguments,
    ties: tuple[int, ...] | None,
    donated: Sequence[Argument],
    out_shardings: Any,
) -> Trace:
    """Traces `fn` as if all its arguments were on the device. `ties` is None without NNX."""

    result_ties = None

    @functools.wraps(fn, assigned=("__name__",), updated=())
    def flat(*leaves: Any) -> tuple[Any, dict[int, Any]]:
        nonlocal result_ties
        result, updates = call_on(fn, arguments, leaves, ties)
        result_ties = modules.ties(result) if modules.variables_in(result) else None
        return result, updates

    specs = [as_traced(spec) for spec in arguments.specs]
    jaxpr, (result, updates) = jax.make_jaxpr(flat, return_shape=True)(*specs)
    result_tree: Any
    result_leaves, result_tree = jax.tree.flatten(result)
    updated = tuple(sorted(updates))
    replaces = _match(donated, specs, result_tree, result_leaves)
    replaces.update(enumerate(updated, len(result_leaves)))
    shardings = jax.tree.broadcast(out_shardings, result, is_leaf=lambda x: x is None)
    flat_shardings = result_tree.flatten_up_to(shardings) + [None] * len(updated)
    positions = frozenset(i for argument in donated for i in argument.leaves)
    # The caller's modules go on holding their unchanged variables.
    positions -= modules.variables_in(arguments.tree).keys() - updates
    return Trace(
        jaxpr, result_tree, result_ties, updated, positions, replaces, tuple(flat_shardings)
    )


def call_on(
    fn: Callable[..., Any],
    arguments: Arguments,
    leaves: Sequence[Any],
    ties: tuple[int, ...] | None,
) -> tuple[Any, dict[int, Any]]:
    """The result of `fn` on `leaves`, and the new value of each leaf that it changed in place."""
    if ties is None:
        args, kwargs = arguments.rebuild(leaves)
        return fn(*args, **kwargs), {}
    tree = modules.tie(arguments.treedef.unflatten(leaves), ties)
    before, variables = jax.tree.leaves(tree), modules.variables_in(tree)
    args, kwargs = unmark(tree)
    result = fn(*args, **kwargs)
    after, treedef = jax.tree.flatten(tree)
    changed = [i for i, (old, new) in enumerate(zip(before, after, strict=False)) if old is not new]
    if treedef != arguments.treedef or any(i not in variables for i in changed):
        raise ValueError(
            "the function adds or replaces attributes of its arguments, and only changes to the "
            "values of their NNX variables can be written back: return the new values instead"
        )
    return result, {i: after[i] for i in changed if before[i] is leaves[i]}


def _match(
    donated: Sequence[Argument], inputs: Sequence[Any], result_tree: Any, outputs: Sequence[Any]
) -> dict[int, int]:
    """Pairs each donated argument with the first, outermost part of the result that is like it."""
    replaces: dict[int, int] = {}
    for argument in donated:
        wanted = [(inputs[i].shape, inputs[i].dtype) for i in argument.leaves]
        parts = deque([(result_tree, 0)])
        while parts:
            tree, first = parts.popleft()
            span = range(first, first + tree.num_leaves)
            if (
                tree == argument.treedef
                and not any(i in replaces for i in span)
                and [(outputs[i].shape, outputs[i].dtype) for i in span] == wanted
            ):
                replaces.update(zip(span, argument.leaves, strict=True))
                break
            for child in tree.children():
                parts.append((child, first))
                first += child.num_leaves
    return replaces
