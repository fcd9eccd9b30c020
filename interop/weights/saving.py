"""`state_dict`: a Flax model's weights in torch's names and layouts."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from interop.arrays import stored_view
from interop.weights import weight_norm
from interop.weights.leaves import Slot, join, matching_globs, slots_of
from interop.weights.matching import COUNTER, Matching, Route
from interop.weights.rules import Rename, Rules
from interop.weights.sources import Layouts, Weights, weights_of
from interop.weights.spellings import Spellings
from interop.weights.undoing import Undoing
from jaxcache import Stored
from jaxcache.memory import views
from jaxcache.memory.buffers import allocate_each
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.threads import run_reads


@without_collecting()
def state_dict(
    model: Any,
    rename: Rename = None,
    layouts: Layouts = None,
    like: Any = None,
    *,
    keep: Collection[str] = (),
    lazy: bool = False,
) -> dict[str, Any]:
    """A Flax model's weights as NumPy arrays, in torch's names and layouts.

    It is the way back from `load_into`. The arrays keep the model's dtypes.

    Args:
        model: An NNX model, linen's variables or a `jc.Model`, in any tier.
        rename, layouts, keep: As they were given to `load_into`. What was kept has its own name.
        like: The source whose keys are wanted. What the model has no place for is copied from it.
            Without it, keys are named as torch's own layers name them, and only rules that put one
            text in the place of another can be undone.
        lazy: Gives unread `jc.Stored` arrays, for `write_checkpoint` to write one at a time.

    >>> from flax import nnx
    >>> {k: x.shape for k, x in state_dict(nnx.Linear(3, 2, rngs=nnx.Rngs(0))).items()}
    {'weight': (2, 3), 'bias': (2,)}
    """
    slots, modules = slots_of(model)
    slots = [slot for slot in slots if slot.is_weight]
    for slot in slots:
        if isinstance(slot.value, jax.ShapeDtypeStruct):
            raise ValueError(f"{slot.name!r} is abstract, and has no value to save")
    spellings, rules = Spellings(slots, modules), Rules(rename)
    weights = _usual_keys(slots, spellings, rules) if like is None else weights_of(like)
    kept = matching_globs(slots, keep)
    optional = {slot.identity for slot in (*kept, *(slot for slot in slots if slot.is_constant))}
    match = functools.partial(Matching, spellings=spellings, optional=optional, is_saving=True)
    matching = match(slots, weights=weights, rules=rules, layouts=layouts)
    arrays = _arrays(matching, weights)
    if kept := [slot for slot in kept if slot.identity not in matching.by_slot]:
        own = _usual_keys(kept, spellings, Rules(None))
        arrays |= _arrays(match(kept, weights=own, rules=Rules(None), layouts=None), own)
    return arrays if lazy else _read(arrays)


def _arrays(matching: Matching, weights: Weights) -> dict[str, Stored]:
    values = {
        identity: stored_view(routes[0].slot.value, routes[0].slot.name)
        for identity, routes in matching.by_slot.items()
    }
    places = _layer_places(matching)
    arrays = {
        key: _assembled(routes, values, places, matching.arrays.get(key))
        for key, routes in matching.by_key.items()
    }
    for key, other in matching.magnitudes.items():
        arrays[other] = weight_norm.magnitude(arrays[key], matching.arrays[other].shape)
    # A key that the model has no place for takes the new value of any that it was tied to.
    tied = {matching.arrays[key].key: x for key, x in arrays.items() if key in matching.arrays}
    for key in weights.names:
        if key.endswith(COUNTER) and key not in arrays and not weights.has_values(key):
            arrays[key] = stored_view(np.int64(0), key)
        elif key not in arrays and key in weights.arrays:
            arrays[key] = tied.get(weights.arrays[key].key, weights.arrays[key])
    return {key: arrays[key] for key in (*weights.names, *arrays) if key in arrays}


def _usual_keys(slots: list[Slot], spellings: Spellings, rules: Rules) -> Weights:
    undoing, keys = Undoing(rules), []
    for slot in (slot for slot in slots if not slot.is_constant):
        ways = [[undoing.keys(x, slot.value.shape) for x in way] for way in spellings.usual(slot)]
        # The rules were written for one way of naming it.
        names = [key for found, _ in max(ways, key=lambda way: way[0][1]) for key in found]
        keys += names
        if slot.key == "var":
            keys += [
                join(x.rpartition(".")[0], COUNTER) for x in names if x.endswith("running_var")
            ]
    return Weights(list(dict.fromkeys(keys)), {})


def _layer_places(matching: Matching) -> dict[int, dict[tuple[int, ...], int]]:
    """For each slot, where each layer of the checkpoint is in it, counted along its first axes."""
    return {
        identity: {stack: i for i, stack in enumerate(sorted({x.at.stack for x in routes}))}
        for identity, routes in matching.by_slot.items()
    }


def _assembled(
    routes: list[Route], values: dict[int, Stored], places: dict[int, Any], old: Stored | None
) -> Stored:
    """The array for one key, unread."""
    parts = []
    for route in routes:
        array, layers = values[route.slot.identity], places[route.slot.identity]
        shape, place = route.arrangement.flax_shape, layers[route.at.stack]
        if route.at.stack:
            array = views.sliced(
                views.reshaped(array, (len(layers), *shape)), [slice(place, place + 1)]
            )
        array = route.arrangement.to_torch(views.reshaped(array, shape))
        if not route.is_whole:
            array = views.sliced(array, [slice(route.slot_row, route.slot_row + route.rows)])
        parts.append(views.elementwise(np.zeros_like, array) if route.is_addend else array)
    rows = sum(route.rows for route in routes)
    array = views.joined(parts, (rows, *parts[0].shape[1:])) if parts[1:] else parts[0]
    if routes[0].is_turned:
        array = stored_view(array.read(), array.name) if parts[1:] else array
        array = views.transposed(array, (1, 0))
    if old is None:
        return array
    is_narrowed = jnp.issubdtype(old.dtype, jnp.integer) and jnp.issubdtype(
        array.dtype, jnp.integer
    )
    return views.reshaped(array.astype(old.dtype) if is_narrowed else array, old.shape)


def _read(arrays: dict[str, Stored]) -> dict[str, np.ndarray]:
    """Tied arrays become one."""
    distinct = {array.key: array for array in arrays.values()}
    sizes = [array.nbytes for array in distinct.values()]
    pairs = list(zip(distinct.values(), allocate_each(sizes), strict=True))
    run_reads([read for array, buffer in pairs for read in array.reads(buffer)], sum(sizes))
    values = {array.key: array.view(buffer) for array, buffer in pairs}
    return {name: values[array.key] for name, array in arrays.items()}
