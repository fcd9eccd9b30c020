"""Building a model without its weights, choosing how they are sharded, and then loading them."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Var
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxcache.graph.graph import Graph, aval_of
from jaxcache.memory.jax_arrays import put_on
from jaxcache.memory.moves import place_stored
from jaxcache.memory.stored import Stored
from jaxcache.memory.tiers import in_tier, tier_of
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.parameters import spec_of


def build_model(module: Module) -> tuple[Module, Info]:
    """What was given to `deploy` counts over what the factory says."""
    if module.factory is None:
        return module, Info.of(0)
    names = "inputs", "eos_token_ids", "max_length", "factory"
    given = {name: getattr(module, name) for name in names if getattr(module, name)}
    if not isinstance(built := module.factory.build(), Module):
        raise TypeError(f"a factory's build must return a Module, not {built!r:.80}")
    return built.replace(**given), Info.of(1)


def shard(
    module: Module, *, mesh: Mesh | int | None = None, axis: str | None = None
) -> tuple[Module, Info]:
    """Tensor parallelism along `axis`, by default the last, of a mesh or of so many devices.

    A projection is split by its outputs, and the next one that reads those by its inputs, as in
    Megatron-LM (arXiv:1909.08053). The compiler does the rest.
    """
    if mesh is None:
        return module, Info.of(0)
    if isinstance(mesh, int):
        if not 0 < mesh <= jax.device_count():
            raise ValueError(f"a mesh takes 1 to {jax.device_count()} devices here, not {mesh}")
        mesh = jax.make_mesh((mesh,), ("model",))
    mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)
    if (axis := axis or mesh.axis_names[-1]) not in mesh.axis_names:
        raise ValueError(f"the mesh has no axis {axis!r}, only {mesh.axis_names}")
    split: dict[str, int] = {}
    for graph in module.graphs.values():
        split = _split_axes(graph, mesh.shape[axis]) | split
    specs = {name: jax.P(*[None] * number, axis) for name, number in split.items()}
    shardings = {name: NamedSharding(mesh, specs.get(name, jax.P())) for name in module.params}
    return module.replace(shardings=shardings), Info(num_matches=len(split))


def _split_axes(graph: Graph, parts: int) -> dict[str, int]:
    found: dict[str, int] = {}
    split: set[Var] = set()  # the values of which each device has a part
    for node in graph.nodes:
        is_split = not split.isdisjoint(node.reads)
        if node.op == "projection":
            weight: Any = node.inputs[1]
            axis = node.params["operation"].axis(of_output=not is_split)
            if fits := aval_of(weight).shape[axis] % parts == 0:
                found.setdefault(weight.name, axis)
            is_split = fits and not is_split
        if is_split:
            split.update(node.outputs)
    return found


def load_weights(module: Module) -> tuple[Module, Info]:
    """Each stays in its tier: it is `generate` that knows the budgets."""
    params = module.params
    if module.factory is not None:
        params = module.parameters.flat(module.factory.load(module.parameters.tree(params)))
        _check(params, module.params)
    if module.shardings:
        params = {name: _sharded(x, module.shardings[name]) for name, x in params.items()}
    return module.replace(params=params), Info.of(len(params) * (params is not module.params))


def _sharded(array: Any, sharding: Any) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    if isinstance(array, Stored):
        return place_stored([array], [array.tier], [sharding])[0]
    return put_on(array, in_tier(sharding, tier_of(array)))


def _check(loaded: Mapping[str, Any], built: Mapping[str, Any]) -> None:
    for name, array in loaded.items():
        if (found := spec_of(array)) != (wanted := spec_of(built[name])):
            raise ValueError(f"the factory loaded {name!r} as {found}, and built it as {wanted}")
