"""Running a graph for one token on all the tokens of a step."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxcache import kv
from jaxcache.graph.graph import Atom, Graph, Node, aval_of, look_up, variables
from jaxcache.kv.steps import last_token
from jaxcache.memory.values import onload
from jaxcache.transforms.axes import Places
from jaxcache.transforms.module import Argument, Weight, is_narrowed
from jaxcache.transforms.refusals import DeployError, line_of
from jaxcache.transforms.stateful import MATCHED, Level, Stateful, levels_in, stateful


class Runner:
    """Ordinary nodes run under `jax.vmap`. Projections and stateful nodes see the whole step."""

    def __init__(self, graph: Graph, places: Sequence[Places]) -> None:
        for node in graph.nodes:
            if node.op in MATCHED:
                raise DeployError(f"the {node.op} at {line_of(node)} was given no cached form")
        if not is_narrowed(graph):
            raise DeployError("a graph was not narrowed to one token")
        self._graph, self._places, self._levels = graph, places, levels_in(graph)
        self._constants = dict(
            zip(graph.constants, onload([*graph.constants.values()]), strict=True)
        )
        self.operations: list[Stateful] = list(filter(None, map(stateful, graph.nodes)))
        self._runs = [list(nodes) for _, nodes in itertools.groupby(graph.nodes, self._run_of)]

    def __call__(
        self,
        weights: Mapping[str, Any],
        leaves: Sequence[Any],
        layers: Sequence[Any],
        step: kv.Step,
        last_only: bool,
    ) -> tuple[list[Any], list[Any]]:
        """The graph's results for the `leaves` of the host's call, and the new layers."""
        values, lead, written = dict(self._constants), step.positions.shape, list[Any]()
        for var in self._graph.inputs:
            if isinstance(var, Weight):
                values[var] = weights[var.name]
            elif isinstance(var, Argument):
                values[var] = self._argument(var, leaves, step)
        for nodes in self._runs:
            if last_only and lead[1] > 1 and len(written) == len(layers):
                values, lead = self._last(values, step), (lead[0], 1)
            node = nodes[0]
            if operation := stateful(node):
                pairs = zip(node.inputs, operation.levels, strict=True)
                args = [self._spread(atom, values, level, lead) for atom, level in pairs]
                results, layer = operation(layers[len(written)], step, *args)
                values.update(zip(node.outputs, results, strict=True))
                written.append(layer)
            elif node.op == "projection":
                values.update(
                    zip(node.outputs, node.apply(look_up(values, node.inputs)), strict=True)
                )
            else:
                values.update(self._mapped(nodes, values, lead))
        if last_only and lead[1] > 1:
            values, lead = self._last(values, step), (lead[0], 1)
        pairs_out = zip(self._graph.outputs, self._places, strict=True)
        return [self._result(atom, places, values, lead) for atom, places in pairs_out], written

    def _level(self, atom: Atom) -> Level:
        return self._levels.get(atom, Level.ONCE) if isinstance(atom, Var) else Level.ONCE

    def _run_of(self, node: Node) -> Any:
        return node if node.op == "projection" or stateful(node) else None

    def _argument(self, var: Argument, leaves: Sequence[Any], step: kv.Step) -> jax.Array:
        if var.index is None:
            return jnp.maximum(step.positions, 0)[..., None]
        x, own = jnp.asarray(leaves[var.index]), aval_of(var)
        along = [place.axis for place in sorted(var.places)]
        wanted = list(own.shape)
        for place in var.places:
            wanted[place.axis] = step.positions.shape[place.is_tokens]
        if x.shape != tuple(wanted):
            raise ValueError(
                f"an input is {x.shape}, and the model was deployed for {tuple(wanted)}"
            )
        x = jnp.moveaxis(x.astype(own.dtype), along, range(len(along)))
        lead = step.positions.shape[: self._level(var)]
        return jnp.broadcast_to(x, (*lead, *x.shape[len(along) :])).reshape((*lead, *own.shape))

    def _spread(self, atom: Atom, values: Any, level: Level, lead: tuple[int, ...]) -> jax.Array:
        x, own = jnp.asarray(look_up(values, [atom])[0]), self._level(atom)
        shape = (*lead[:level], *aval_of(atom).shape)
        return jnp.broadcast_to(jnp.expand_dims(x, range(own, level)), shape)

    def _result(self, atom: Atom, places: Places, values: Any, lead: tuple[int, ...]) -> jax.Array:
        level, along = Level.of(places), [place.axis for place in sorted(places)]
        if self._level(atom) > level or len(along) < level:
            raise DeployError("a graph's result that differs by position needs a batch axis too")
        x = self._spread(atom, values, level, lead).squeeze([level + axis for axis in along])
        return jnp.moveaxis(x, range(level), along)

    def _mapped(self, nodes: list[Node], values: Any, lead: tuple[int, ...]) -> dict[Var, Any]:
        made = [var for node in nodes for var in node.outputs]
        inputs = tuple({var: None for node in nodes for var in node.reads if var in values})
        run: Any = Graph(inputs, tuple(nodes), tuple(made))
        for level in Level.TOKEN, Level.ROW:
            ins, outs = (
                [0 if self._level(x) >= level else None for x in own] for own in (inputs, made)
            )
            run = jax.vmap(run, tuple(ins), outs, axis_size=lead[level - 1]) if 0 in ins else run
        return dict(zip(made, run(*look_up(values, inputs)), strict=True))

    def _last(self, values: dict[Var, Any], step: kv.Step) -> dict[Var, Any]:
        """With only each row's last real token, in the values that are still to be read."""
        waiting = (node for node in self._graph.nodes if values.keys().isdisjoint(node.outputs))
        needed = {*variables(self._graph.outputs), *(var for node in waiting for var in node.reads)}
        return {
            var: last_token(x, step.positions) if self._level(var) == Level.TOKEN else x
            for var, x in values.items()
            if var in needed
        }
