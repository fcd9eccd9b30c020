"""Making one product of the projections that share an input, by joining their weights."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.memory.capacity import free_device_bytes
from jaxcache.memory.moves import lies_in
from jaxcache.memory.tiers import a_device
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module, Weight
from jaxcache.transforms.parameters import Fusion


def fuse_projections(module: Module) -> tuple[Module, Info]:
    """The caller's arrays live on beside the joined ones, so this is for a device with room."""
    fusions = _fusions(module)
    parts = [module.params[name] for fusion in fusions for name in fusion.names]
    free = free_device_bytes(a_device(parts[0].sharding)) if parts else 0
    if not parts or 4 * sum(x.nbytes for x in parts) > (free or 0):
        return module, Info.of(0)
    params = dict(module.params)
    for fusion in fusions:
        params[fusion.name] = jnp.concatenate([params.pop(x) for x in fusion.names], fusion.axis)
    graphs = {name: _fused(graph, fusions, params) for name, graph in module.graphs.items()}
    parameters = dataclasses.replace(module.parameters, fusions=tuple(fusions))
    return module.replace(params=params, graphs=graphs, parameters=parameters), Info.of(
        len(fusions)
    )


def _siblings(graph: Graph) -> list[list[Node]]:
    groups: defaultdict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "projection":
            how, weight = node.params["operation"], aval_of(node.inputs[1])
            axis = how.axis(of_output=True)
            rest = weight.shape[:axis], weight.shape[axis + 1 :], weight.dtype
            groups[node.inputs[0], how, rest].append(node)
    return [nodes for nodes in groups.values() if len(nodes) > 1]


def _names(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(node.inputs[1].name for node in nodes)  # type: ignore[union-attr]


def _fusions(module: Module) -> list[Fusion]:
    """Only of weights that nothing else reads, and that lie whole on one device."""
    graphs, found = module.graphs.values(), {}
    groups = [nodes for graph in graphs for nodes in _siblings(graph)]
    group_of = {node: _names(nodes) for nodes in groups for node in nodes}
    uses: defaultdict[str, set[Any]] = defaultdict(set)
    for node in (node for graph in graphs for node in graph.nodes):
        for var in node.reads:
            if isinstance(var, Weight):
                uses[var.name].add(group_of.get(node))
    for nodes in groups:
        names, axis = _names(nodes), nodes[0].params["operation"].axis(of_output=True)
        arrays = [module.params[name] for name in names]
        is_at_hand = all(lies_in(x, "device") and len(x.devices()) == 1 for x in arrays)
        if is_at_hand and all(uses[x] == {names} for x in names) and len(set(names)) == len(names):
            found[names] = Fusion(names, axis, tuple(x.shape[axis] for x in arrays))
    return list(found.values())


def _fused(graph: Graph, fusions: list[Fusion], params: dict[str, Any]) -> Graph:
    weights = {x.names: Weight(jax.typeof(params[x.name]), x.name) for x in fusions}
    group_of = {x: nodes for nodes in _siblings(graph) if _names(nodes) in weights for x in nodes}
    results: dict[Node, Atom] = {}

    def fuse(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node in group_of and node not in results:
            nodes = group_of[node]
            avals = [aval_of(x.outputs[0]) for x in nodes]
            cuts = tuple(itertools.accumulate(aval.shape[-1] for aval in avals[:-1]))
            how = dataclasses.replace(node.params["operation"], cuts=cuts)
            inputs = node.inputs[0], weights[_names(nodes)]
            results.update(zip(nodes, editor.custom("projection", how, inputs, avals), strict=True))
        return [results[node]] if node in results else None

    gone = set(itertools.chain(*weights))
    inputs: list[Var] = [x for x in graph.inputs if not (isinstance(x, Weight) and x.name in gone)]
    return dataclasses.replace(rewrite(graph, fuse)[0], inputs=(*inputs, *weights.values()))
