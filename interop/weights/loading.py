"""`load_into`: filling a Flax model from torch's weights."""

import itertools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core.meta import Partitioned
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from interop.weights import weight_norm
from interop.weights.leaves import Slot, holding, matching_globs, slots_of, with_holders
from interop.weights.matching import Matching, Route
from interop.weights.rules import Rename, Rules
from interop.weights.sources import Layouts, weights_of
from interop.weights.spellings import Spellings
from jaxcache.memory import views
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.moves import place_stored
from jaxcache.memory.progress import bytes_bar
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Stored, Tier
from jaxcache.memory.tiers import TIERS, sharding_of, tier_of


@without_collecting()
def load_into(
    model: Any,
    source: Any,
    rename: Rename = None,
    layouts: Layouts = None,
    *,
    keep: Collection[str] = (),
    to: Tier | None = None,
    directory: Directory = None,
    seed: int = 0,
    progress: bool = False,
) -> Any:
    """A new model like `model`, with the weights of `source` in Flax's names and layouts.

    Each array goes from the file to the dtype, tier and sharding of the one that it replaces. One
    error lists every key that is missing, unused or misshapen.

    Args:
        model: An NNX model or linen's variables, concrete or from `eval_shape`.
        source: What `read_checkpoint` takes, a state dict, or a torch module.
        rename: Maps a regular expression over the source's keys to a replacement; to several, to
            split a tensor; to a `Stack`; or to None, to drop it. A tuple of expressions fuses.
        layouts: Maps a glob over keys or layers to "linear", "conv1d", "conv", "conv_transpose", a
            `Flattened`, or an order of axes, where the source does not say what a layer is.
        keep: Globs over the model's paths, for arrays that the source need not have.
        to: The tier for all the weights. For "disk", those that must be rearranged are spilled to
            `directory`.
        seed: For the random streams of an abstract model.

    >>> import torch
    >>> from flax import nnx
    >>> linear = load_into(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), torch.nn.Linear(3, 2))
    >>> linear.kernel.shape
    (3, 2)
    """
    if to not in (None, *TIERS):
        raise ValueError(f"to={to!r} is not a tier: give 'device', 'host' or 'disk'")
    slots, modules = slots_of(model)
    weights = [slot for slot in slots if slot.is_weight]
    optional = _optional(weights, keep)
    spellings, rules = Spellings(weights, modules), Rules(rename)
    matching = Matching(weights, spellings, weights_of(source), rules, layouts, optional=optional)
    arrays = matching.arrays
    for key, magnitude in matching.magnitudes.items():
        arrays[key] = weight_norm.folded(arrays[magnitude], arrays[key])

    # Slots that would read the same bytes in the same way were tied, and become one variable.
    leaders: dict[int, Slot] = {}
    wanted: dict[Any, tuple[Slot, Stored, Tier, Sharding | None]] = {}
    for identity, routes in matching.by_slot.items():
        slot = routes[0].slot
        array, tier, sharding = _assembled(routes, arrays), to or _tier(slot), _sharding(slot)
        same = array.storage, array.offset, array.shape, array.strides, array.dtype
        place = (*same, type(slot.holder), tier, sharding) if array.size else identity
        leaders[identity] = wanted.setdefault(place, (slot, array, tier, sharding))[0]
    filled, unread, tiers, shardings = zip(*wanted.values(), strict=True) if wanted else [()] * 4
    with bytes_bar("Loading", sum(x.nbytes for x in unread) if progress else 0, progress) as bar:
        values = place_stored(unread, tiers, shardings, directory=directory, on_moved=bar.update)

    holders = {
        slot: holding(slot.holder, value) for slot, value in zip(filled, values, strict=True)
    }
    for i, slot in enumerate(slots):
        if leaders.setdefault(slot.identity, slot) not in holders:
            holders[slot] = holding(slot.holder, _unloaded(slot, seed, i))
    return with_holders(model, [holders[leaders[slot.identity]] for slot in slots])


def _optional(slots: list[Slot], globs: Collection[str]) -> set[int]:
    kept = matching_globs(slots, globs)
    if abstract := [x.name for x in kept if isinstance(x.value, jax.ShapeDtypeStruct)]:
        raise ValueError(f"{abstract[0]!r} is abstract, and has no value to keep")
    kept += [x for x in slots if x.is_constant and not isinstance(x.value, jax.ShapeDtypeStruct)]
    return {slot.identity for slot in kept}


def _assembled(routes: list[Route], arrays: dict[str, Stored]) -> Stored:
    """The array for one slot, unread."""
    slot = routes[0].slot
    if len(routes) == 1 and not routes[0].at.stack:
        return routes[0].arrangement.to_flax(_rows(routes[0], arrays, slot.value.dtype))
    layers = []
    for _, group in itertools.groupby(routes, lambda route: route.at.stack):
        own = list(group)
        arrangement = own[0].arrangement
        terms = [
            views.joined(
                [_rows(x, arrays, slot.value.dtype) for x in term], arrangement.torch_shape
            )
            for _, term in itertools.groupby(own, lambda route: route.is_addend)
        ]
        total = views.elementwise(np.add, *terms) if terms[1:] else terms[0]
        layers.append(arrangement.to_flax(total))
    for count in reversed(slot.value.shape[: len(routes[0].at.stack)]):
        runs = (layers[i : i + count] for i in range(0, len(layers), count))
        layers = [views.joined(run, (count, *run[0].shape)) for run in runs]
    return layers[0]


def _rows(route: Route, arrays: dict[str, Stored], dtype: Any) -> Stored:
    array = arrays[route.key]
    array = array if array.dtype == dtype else array.astype(dtype)
    array = views.transposed(array, (1, 0)) if route.is_turned else array
    if route.at.split:
        return views.sliced(array, [slice(route.key_row, route.key_row + route.rows)])
    return array


def _tier(slot: Slot) -> Tier:
    return "device" if isinstance(slot.value, np.ndarray) else tier_of(slot.value)


def _sharding(slot: Slot) -> Sharding | None:
    sharding = sharding_of(slot.value)
    if sharding is None and isinstance(box := slot.holder, Partitioned):
        mesh = box.mesh or jax.sharding.get_mesh()
        return None if mesh.empty else box.get_sharding(mesh)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = getattr(slot.holder, "mesh", None) or jax.sharding.get_mesh()
        if sharding.mesh.empty:
            return None
        if mesh.shape != sharding.mesh.shape:
            raise ValueError(f"{slot.name!r} was made under a mesh: load it under jax.set_mesh too")
        return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    return sharding


def _unloaded(slot: Slot, seed: int, number: int) -> Any:
    """The model's own value or, for an abstract key, count or cache, a new one."""
    if not isinstance(spec := slot.value, jax.ShapeDtypeStruct):
        # A copy, so that donating one model does not delete a part of the other.
        return jnp.copy(spec) if isinstance(spec, jax.Array) and _tier(slot) == "device" else spec
    if jnp.issubdtype(spec.dtype, jax.dtypes.prng_key):
        key = jax.random.fold_in(jax.random.key(seed, dtype=spec.dtype), number)
        value = jax.random.split(key, math.prod(spec.shape)).reshape(spec.shape)
    else:
        value = jnp.zeros(spec.shape, spec.dtype)
    return jax.device_put(value, _sharding(slot))
