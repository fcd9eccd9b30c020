"""Running a graph in fp32 where it asks for 16 bits, so that rounding hides nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcache.graph.control import branch_for, split_operands
from jaxcache.graph.graph import Graph, Node, aval_of, from_jaxpr, look_up

_NARROW = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)
_EXACT = lax.Precision.HIGHEST, lax.Precision.HIGHEST


def widened(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        results = in_fp32(from_jaxpr(jaxpr), *jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def in_fp32(graph: Graph, *args: Any) -> list[Any]:
    values = {**graph.constants, **dict(zip(graph.inputs, args, strict=True))}
    for node in graph.nodes:
        values.update(zip(node.outputs, _apply(node, look_up(values, node.inputs)), strict=True))
    return list(map(_wide, look_up(values, graph.outputs)))


def _apply(node: Node, args: list[Any]) -> Sequence[Any]:
    if node.op == "scan":
        return _scan(node, args)
    if node.op == "cond" and (branch := branch_for(node, jax.default_backend())):
        return in_fp32(branch, *args[1:])
    if node.op == "cond":
        return lax.switch(args[0], [functools.partial(in_fp32, x) for x in node.bodies], *args[1:])
    if node.bodies or node.op == "bitcast_convert_type":  # which have their types built in
        pairs = zip(args, node.inputs, strict=True)
        return node.apply(
            [x.astype(t) if (t := aval_of(y).dtype) in _NARROW else x for x, y in pairs]
        )
    params = {
        name: np.dtype(np.float32) if isinstance(x, np.dtype) and x in _NARROW else x
        for name, x in node.params.items()
    }
    params |= {"precision": _EXACT} if "precision" in params else {}
    # A weight is widened after its rows are taken, not before.
    is_selection = node.op in ("gather", "slice", "dynamic_slice", "squeeze", "reshape")
    wide = Node(node.eqn.replace(params=params), node.inputs, node.outputs)
    return wide.apply(args if is_selection else list(map(_wide, args)))


def _scan(node: Node, args: list[Any]) -> list[Any]:
    (fixed,), carried, stacked = split_operands(node, args)

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = in_fp32(node.bodies[0], *fixed, *carry, *rows)
        return results[: len(carry)], results[len(carry) :]

    length, reverse = node.params["length"], node.params["reverse"]
    last, stacks = lax.scan(step, list(map(_wide, carried)), stacked, length, reverse)
    return [*last, *stacks]


def _wide(x: Any) -> Any:
    return x.astype(np.float32) if getattr(x, "dtype", None) in _NARROW else x
