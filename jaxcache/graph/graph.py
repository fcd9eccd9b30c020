"""The graph: made from a jaxpr with every call inlined, and run again by binding its nodes."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

Atom = Var | Literal
Splits = tuple[tuple[tuple[str, int], ...], ...]  # for each axis, the mesh axes that divide it

# The calls that only group equations, with the parameter that holds them. Custom derivatives can
# be dropped because a graph is never differentiated: gradients are taken before it is traced.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
# The parameters that hold the bodies of control flow.
BODY_PARAMS = {"cond": ("branches",), "scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


class Split(Var):
    """A variable of which each device holds one of `parts` shards."""

    __slots__ = "parts", "splits"

    def __init__(self, aval: Any, splits: Splits) -> None:
        super().__init__(aval)
        self.splits, self.parts = splits, math.prod(n for axes in splits for _, n in axes)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One operation. `eqn` says what it does; its own variables are not used."""

    eqn: JaxprEqn
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    # The functions inside: a scan's body, a while's test and body, a cond's branches.
    bodies: tuple["Graph", ...] = ()
    op: str = dataclasses.field(init=False)
    reads: tuple[Var, ...] = dataclasses.field(init=False)  # the distinct variables of `inputs`

    def __post_init__(self) -> None:
        self.op = self.eqn.primitive.name
        self.reads = tuple({atom: None for atom in self.inputs if isinstance(atom, Var)})

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    def apply(self, args: Sequence[Any]) -> Sequence[Any]:
        primitive, source = self.eqn.primitive, self.eqn.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            self.eqn.ctx.manager,
        ):
            result = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params))
        return result if primitive.multiple_results else [result]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A function as nodes in running order. `constants` are the arrays that it closes over."""

    inputs: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Atom, ...]
    constants: Mapping[Var, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *args: Any) -> list[Any]:
        values = {**self.constants, **dict(zip(self.inputs, args, strict=True))}
        for node in self.nodes:
            values.update(zip(node.outputs, node.apply(look_up(values, node.inputs)), strict=True))
        return look_up(values, self.outputs)


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def renamed(names: Mapping[Any, Atom], atoms: Iterable[Atom]) -> tuple[Atom, ...]:
    return tuple([names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms])


def look_up(values: Mapping[Var, Any], atoms: Iterable[Atom]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def aval_of(atom: Atom) -> Any:
    """The shape and dtype of `atom`."""
    return atom.aval


def nbytes(atom: Atom) -> int:
    """The size of `atom` on one device. Tokens and the like have none."""
    return _aval_bytes(atom.aval) // (atom.parts if type(atom) is Split else 1)


def splits_of(atom: Atom) -> Splits:
    return atom.splits if isinstance(atom, Split) else ((),) * aval_of(atom).ndim


def like(atom: Atom, rows: int | None = None) -> Var:
    """A new variable of the type of `atom`, or of that many of its rows."""
    aval = aval_of(atom)
    if rows is None:
        return Split(aval, atom.splits) if isinstance(atom, Split) else Var(aval)
    aval = aval.update(shape=(rows, *aval.shape[1:]))
    return Split(aval, ((), *atom.splits[1:])) if isinstance(atom, Split) else Var(aval)


@functools.lru_cache(4096)
def _aval_bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def from_jaxpr(jaxpr: Any, *, exact_lines: bool = False) -> Graph:
    """The graph of a jaxpr, open or closed, `pruned`.

    JAX traces a function such as `jnp.cumsum` once, so its nodes name the line of its first call.
    With `exact_lines`, which takes longer, each names its own.
    """
    builder = _Builder(exact_lines)
    inputs = tuple(Var(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars)
    outputs = builder.inline(jaxpr, inputs)
    return pruned(Graph(inputs, tuple(builder.nodes), outputs, builder.constants))


def pruned(graph: Graph) -> Graph:
    """`graph` without the nodes that no output or effect needs."""
    needed, nodes = set(variables(graph.outputs)), []
    for node in reversed(graph.nodes):
        if node.eqn.effects or not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            nodes.append(node)
    constants = {var: value for var, value in graph.constants.items() if var in needed}
    return Graph(graph.inputs, tuple(reversed(nodes)), graph.outputs, constants)


def splice(fn: Callable[..., Any], *inputs: Atom) -> tuple[list[Node], tuple[Atom, ...]]:
    """The nodes and outputs of `fn(*inputs)`, to put into a graph. `fn` closes over no arrays."""
    builder = _Builder()
    outputs = builder.inline(jax.make_jaxpr(fn)(*map(aval_of, inputs)), inputs)
    return builder.nodes, outputs


def copy_node(source: Atom, target: Var) -> Node:
    return Node(_copy_equation(source.aval), (source,), (target,))


@functools.lru_cache(256)
def _copy_equation(aval: Any) -> Any:
    (node,), _ = splice(jax.lax.copy_p.bind, Var(aval))
    return node.eqn


class _Builder:
    def __init__(self, exact_lines: bool = False) -> None:
        self._exact_lines = exact_lines
        self.nodes: list[Node] = []
        self.constants: dict[Var, Any] = {}
        self._constant_vars: dict[int, Var] = {}
        self._bodies: dict[int, tuple[Graph, ...]] = {}

    def inline(self, closed: Any, inputs: Sequence[Atom]) -> tuple[Atom, ...]:
        jaxpr = getattr(closed, "jaxpr", closed)
        names: dict[Var, Atom] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
            names[var] = self._constant(var, value)

        for eqn in jaxpr.eqns:
            names.update(zip(eqn.outvars, self._add(eqn, renamed(names, eqn.invars)), strict=True))
        return renamed(names, jaxpr.outvars)

    def _constant(self, var: Var, value: Any) -> Var:
        constant = self._constant_vars.setdefault(id(value), Var(var.aval))
        self.constants[constant] = value
        return constant

    def _add(self, eqn: JaxprEqn, inputs: tuple[Atom, ...]) -> tuple[Atom, ...]:
        body = eqn.params.get(_CALLS.get(eqn.primitive.name, ""))
        if body is not None and not _must_stay_whole(eqn):
            first, results = len(self.nodes), self.inline(body, inputs)
            if self._exact_lines and _is_part_of_jax(body):
                for node in self.nodes[first:]:
                    node.eqn = node.eqn.replace(source_info=eqn.source_info)
            return results
        outputs = tuple(Var(var.aval) for var in eqn.outvars)
        # Layers that share a jitted function share its equations, whose bodies are converted once.
        if id(eqn) not in self._bodies:
            convert = functools.partial(from_jaxpr, exact_lines=self._exact_lines)
            self._bodies[id(eqn)] = tuple(map(convert, _inner_jaxprs(eqn)))
        self.nodes.append(Node(eqn, inputs, outputs, self._bodies[id(eqn)]))
        return outputs


def _is_part_of_jax(closed: Any) -> bool:
    place = getattr(closed, "jaxpr", closed).debug_info.func_src_info
    return os.path.dirname(jax.__file__) + os.sep in place


def _inner_jaxprs(eqn: JaxprEqn) -> Iterable[Any]:
    if eqn.primitive.name == "cond":
        return eqn.params["branches"]
    if eqn.primitive.name in BODY_PARAMS:
        return [eqn.params[name] for name in BODY_PARAMS[eqn.primitive.name]]
    return jaxprs_in_params(eqn.params)


def _must_stay_whole(call: JaxprEqn) -> bool:
    """Whether a call does more than group: it reshards, or keeps a recomputation from merging."""
    shardings = (*call.params.get("in_shardings", ()), *call.params.get("out_shardings", ()))
    reshards = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return reshards or bool(call.params.get("differentiated"))
