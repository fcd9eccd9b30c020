"""How the operands of `scan`, `while` and `cond` reach their bodies."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend.core import Var

from jaxcache.graph.graph import Graph, Node

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """Body `i` takes `fixed[i]`, then `carried`, then one row of each of `stacked`."""

    fixed: list[list[T]]
    carried: list[T]
    stacked: list[T]


def is_control_flow(node: Node) -> bool:
    """Whether `node` chooses or repeats at run time. `lax.platform_dependent` does not."""
    return node.op in ("scan", "while", "cond") and not node.params.get("branches_platforms")


def branch_for(node: Node, platform: str | None) -> Graph | None:
    """The branch that a `lax.platform_dependent` takes on `platform`, or else its default."""
    choices = list(zip(node.params.get("branches_platforms") or (), node.bodies, strict=False))
    named = (body for platforms, body in choices if platforms and platform in platforms)
    return next(named, None) or next((body for platforms, body in choices if not platforms), None)


def split_operands(node: Node, operands: Sequence[T]) -> Operands[T]:
    """`operands`, which line up with the node's inputs, by role. A cond's index has none."""
    items, params = list(operands), node.params
    if node.op == "cond":
        return Operands([items[1:]] * len(params["branches"]), [], [])
    if node.op == "while":
        test, both = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return Operands([items[:test], items[test:both]], items[both:], [])
    if "num_consts" in params:  # until jax 0.10
        fixed, carried = params["num_consts"], params["num_carry"]
    else:
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    return Operands([items[:fixed]], items[fixed : fixed + carried], items[fixed + carried :])


def body_operands(node: Node, operands: Sequence[T]) -> list[dict[Var, T]]:
    """For each body, which of `operands` each of its inputs comes from."""
    fixed, carried, stacked = split_operands(node, operands)
    return [
        dict(zip(body.inputs, (*own, *carried, *stacked), strict=True))
        for body, own in zip(node.bodies, fixed, strict=True)
    ]
