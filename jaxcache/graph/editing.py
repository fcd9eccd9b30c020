"""Making one graph from another, and finding what a value is made from."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, Var

from jaxcache.graph.graph import (
    Atom,
    Graph,
    Node,
    aval_of,
    from_jaxpr,
    like,
    pruned,
    renamed,
    variables,
)


@dataclasses.dataclass(eq=False, slots=True)
class Custom(Node):
    """A node that is no primitive of JAX's. Its `operation` is a function that does its work."""

    @property
    def operation(self) -> Any:
        return self.params["operation"]

    def apply(self, args: Sequence[Any]) -> Sequence[Any]:
        return self.operation(*args)


class Editor:
    """Builds the new graph for `rewrite`. A rule most often needs only `call`.

    Its methods take the values of the old graph, or of the new.
    """

    def __init__(self, graph: Graph) -> None:
        self.inputs, self.constants = list(graph.inputs), dict(graph.constants)
        self.nodes: list[Node] = []
        self.names: dict[Var, Atom] = {}
        self.source: Any = None  # the equation whose line new nodes are credited to
        self._outputs = graph.outputs

    def current(self, atoms: Iterable[Atom]) -> tuple[Atom, ...]:
        """What stands for each of `atoms` in the new graph."""
        return renamed(self.names, atoms)

    def add(self, node: Node) -> tuple[Var, ...]:
        """Appends `node`, and returns its outputs."""
        inputs, made = self.current(node.inputs), node.outputs
        is_same = all(a is b for a, b in zip(inputs, node.inputs, strict=True))
        self.nodes.append(node if is_same else type(node)(node.eqn, inputs, made, node.bodies))
        return made

    def replace(self, node: Node, atoms: Iterable[Atom]) -> None:
        """From now on, `atoms` stand for the outputs of `node`."""
        self.names.update(zip(node.outputs, self.current(atoms), strict=True))

    def inline(self, graph: Graph, *inputs: Atom, credited: bool = False) -> tuple[Atom, ...]:
        """Appends a copy of `graph`. If `credited`, its nodes take the line of `source`."""
        self.constants.update(graph.constants)
        names: dict[Var, Atom] = dict(zip(graph.inputs, self.current(inputs), strict=True))
        for node in graph.nodes:
            eqn = node.eqn.replace(source_info=self.source.source_info) if credited else node.eqn
            outputs = tuple(map(like, node.outputs))
            self.nodes.append(type(node)(eqn, renamed(names, node.inputs), outputs, node.bodies))
            names.update(zip(node.outputs, outputs, strict=True))
        return renamed(names, graph.outputs)

    def call(self, fn: Callable[..., Any], *inputs: Atom) -> tuple[Atom, ...]:
        """Appends the nodes of `fn(*inputs)`, and returns the leaves of its result."""
        graph = from_jaxpr(jax.make_jaxpr(fn)(*map(aval_of, self.current(inputs))))
        return self.inline(graph, *inputs, credited=self.source is not None)

    def again(self, node: Node, *inputs: Atom) -> tuple[Atom, ...]:
        """Appends the operation of `node` on other `inputs`, which may be of other shapes."""
        return self.call(lambda *args: node.apply(args), *inputs)

    def custom(
        self, op: str, operation: Any, inputs: Iterable[Atom], avals: Iterable[Any]
    ) -> tuple[Var, ...]:
        """Appends a node named `op` that calls `operation`, and gives values of types `avals`."""
        eqn = self.source.replace(primitive=_primitive(op), params={"operation": operation})
        return self.add(Custom(eqn, tuple(inputs), tuple(map(Var, avals))))

    def graph(self) -> Graph:
        """The new graph, without dead code."""
        outputs = self.current(self._outputs)
        return pruned(Graph(tuple(self.inputs), tuple(self.nodes), outputs, self.constants))


@functools.cache
def _primitive(name: str) -> Primitive:
    return Primitive(name)


def rewrite(
    graph: Graph, rule: Callable[[Editor, Node], Sequence[Atom] | None]
) -> tuple[Graph, int]:
    """A new graph, without dead code, and the number of nodes that were replaced.

    `rule(editor, node)` sees each node in turn. It gives None to keep it, or a sequence with a
    value for each of its outputs.
    """
    editor, count = Editor(graph), 0
    for node in graph.nodes:
        editor.source = node.eqn
        if (outputs := rule(editor, node)) is None:
            editor.add(node)
        elif isinstance(outputs, Sequence) and len(outputs) == len(node.outputs):
            editor.replace(node, outputs)
            count += 1
        else:
            raise TypeError(
                f"a rule must give None, or a list of one value for each output of `{node.op}`"
            )
    return editor.graph(), count


class Ancestry:
    """Answers in a time that grows with the answer, not with the graph."""

    def __init__(self, graph: Graph) -> None:
        self._makers = {var: node for node in graph.nodes for var in node.outputs}
        self._order = {node: i for i, node in enumerate(graph.nodes)}

    def maker(self, atom: Atom, op: str | None = None) -> Node | None:
        """The node that makes `atom`, if there is one and, given an `op`, it is that."""
        node = self._makers.get(atom) if isinstance(atom, Var) else None
        return node if node is not None and op in (None, node.op) else None

    def behind(self, atoms: Iterable[Atom], through: Callable[[Node], object]) -> Graph:
        """The graph that makes `atoms` by the nodes that `through` accepts, from what is left."""
        outputs, nodes = tuple(atoms), set()
        leaves: dict[Var, None] = {}
        waiting = variables(outputs)
        while waiting:
            node = self._makers.get(var := waiting.pop())
            if node is None or (node not in nodes and not through(node)):
                leaves[var] = None
            elif node not in nodes:
                nodes.add(node)
                waiting += node.reads
        return Graph(tuple(leaves), tuple(sorted(nodes, key=self._order.__getitem__)), outputs)
