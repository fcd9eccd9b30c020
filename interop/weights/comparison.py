"""`compare`: the first layer at which a Flax model departs from its torch original."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from interop.tensors.convert import to_jax, to_torch
from interop.tensors.recording import TorchCall, record_torch
from interop.weights.leaves import slots_of
from interop.weights.recording import Call, Calls, record, variables_of
from interop.weights.rules import Rename, Rules
from interop.weights.spellings import Spellings
from jaxcache import Stored
from jaxcache.memory.tiers import is_host

OUTPUT = "(output)"


class LayerError(NamedTuple):
    torch_name: str
    flax_name: str
    error: float  # the largest difference, as a share of the size of torch's values


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a sentence, and is true if the models agree.

    Attributes:
        first: torch's name for the first layer that differs, "(output)", or None.
        layers: Each call of a layer that has weights, in torch's order, and then the output.
        skipped: The layers for which the Flax model made no matching call.
    """

    first: str | None
    layers: list[LayerError]
    skipped: list[str]
    summary: str

    def __bool__(self) -> bool:
        return self.first is None

    def __repr__(self) -> str:
        return self.summary


def compare(
    torch_module: Any,
    flax_model: Any,
    *inputs: Any,
    rename: Rename = None,
    kwargs: Mapping[str, Any] | None = None,
    flax_inputs: Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Runs both models for inference, and names the first layer whose outputs differ.

    Args:
        flax_model: An NNX model, or a linen module bound to its variables.
        inputs, kwargs: For torch. Flax gets the same, or with channels last if that suits it
            better, unless it is given `flax_inputs`.
        rename: As it was given to `load_into`.
        tolerance: As a share of the size of each output's values: 1e-4, or 0.05 for 16-bit models.
    """
    slots, modules = slots_of(variables_of(flax_model))
    if away := [
        x.name
        for x in slots
        if isinstance(x.value, Stored) or is_host(getattr(x.value, "sharding", None))
    ]:
        raise ValueError(f"{away[0]!r} is offloaded: compare a model that is on the device")
    spellings, rules = Spellings([slot for slot in slots if slot.is_weight], modules), Rules(rename)
    expected, torch_calls = record_torch(
        torch_module, to_torch(inputs), to_torch(dict(kwargs or {}))
    )
    if not expected:
        raise TypeError("the torch module returns no tensor, nor a container with one")
    partners = {call.name: _partners(call, rules, spellings) for call in torch_calls}
    layers = {name for names, _ in partners.values() for name in names}
    if tolerance is None:
        sizes = [x.dtype.itemsize for x in (*torch_module.parameters(), *(s.value for s in slots))]
        tolerance = 0.05 if 2 in sizes else 1e-4

    def judged(output: Any, calls: Calls) -> Comparison:
        pairs = list(_pair_calls(torch_calls, partners, calls))
        output = output[0] if isinstance(output, tuple | list) and output else output
        got = [np.asarray(x) for x in jax.tree.leaves(output) if hasattr(x, "dtype")]
        last = _Pair(OUTPUT, OUTPUT, Call([], expected), Call([], got))
        skipped = set(partners).difference(pair.torch_name for pair in pairs)
        return _judge([*pairs, last], [name for name in partners if name in skipped], tolerance)

    if flax_inputs is not None:
        given = flax_inputs if isinstance(flax_inputs, tuple | list) else [flax_inputs]
        return judged(*record(flax_model, layers, to_jax(tuple(given)), {}))
    ways = [to_jax((inputs, dict(kwargs or {})))]
    if any(call.is_conv for call in torch_calls):
        ways.insert(0, jax.tree.map(_channels_last, ways[0]))
    results, errors = [], []
    for way in ways:
        try:
            recorded = record(flax_model, layers, *way)
        except Exception as error:  # whatever the model raises for the wrong layout
            errors.append(error)
            continue
        results.append(judged(*recorded))
        if results[-1]:
            return results[-1]
    if not results:
        raise errors[0]
    return max(results, key=lambda result: _agreeing(result.layers, tolerance))


class _Pair(NamedTuple):
    torch_name: str
    flax_name: str
    expected: Call
    got: Call


def _channels_last(x: Any) -> Any:
    is_image = isinstance(x, jax.Array) and x.ndim > 2
    return jax.numpy.moveaxis(x, 1, -1) if is_image else x


def _partners(call: TorchCall, rules: Rules, spellings: Spellings) -> tuple[list[str], Any]:
    """The Flax layers that do the work of a torch one, and its place if it is fused with others."""
    for key in call.keys:
        for name in key, rules.plain(key).removesuffix("_v"):
            renamed = rules.apply(name)
            entries = [spellings.find(at.name) for at in renamed]
            if entries and all(entries):
                return [x for entry in entries if entry for x in entry.layers], renamed[0].fuse
    return [], ()


def _pair_calls(
    torch_calls: list[TorchCall], partners: dict[str, tuple[list[str], Any]], calls: Calls
) -> Iterator[_Pair]:
    """A Flax layer's calls are matched in order, as a scanned one stands for many of torch's."""
    groups: defaultdict[Any, list[TorchCall]] = defaultdict(list)
    numbers = []
    for call in torch_calls:
        names, fuse = partners[call.name]
        numbers.append(len(groups[*names, fuse]))
        groups[*names, fuse].append(call)
    for call, number in zip(torch_calls, numbers, strict=True):
        names, fuse = partners[call.name]
        if not names or any(len(calls[x]) != len(groups[*names, fuse]) for x in names):
            continue
        got = calls[names[0]][number]
        if names[1:]:  # a split
            lead = call.values.outputs[0].shape[:-1]
            parts = [calls[name][number].outputs[0] for name in names]
            if any(part.size % math.prod(lead) for part in parts):
                continue
            got = got._replace(outputs=[np.concatenate([x.reshape(*lead, -1) for x in parts], -1)])
        if fuse:
            before = [x for (*own, place), x in groups.items() if own == names and place < fuse]
            start = sum(group[number].width for group in before)
            got = got._replace(outputs=[got.outputs[0][..., start : start + call.width]])
        yield _Pair(call.name, " + ".join(names), call.values, got)


def _judge(pairs: list[_Pair], skipped: list[str], tolerance: float) -> Comparison:
    layers = [
        LayerError(*pair[:2], _error(pair.expected.outputs, pair.got.outputs)) for pair in pairs
    ]
    note = f" Layers with no match: {len(skipped)}, such as {skipped[0]!r}." if skipped else ""
    if (count := _agreeing(layers, tolerance)) == len(layers):
        worst = max(layer.error for layer in layers)
        summary = f"All {count} outputs that were compared agree, to {worst:.1e}.{note}"
        return Comparison(None, layers, skipped, summary)
    pair, error = pairs[count], layers[count].error
    shapes = [[x.shape for x in call.outputs[:1]] for call in (pair.expected, pair.got)]
    amount = (
        f"by {error:.1e}" if error < math.inf else "in shape or in NaNs ({} and {})".format(*shapes)
    )
    if pair.torch_name == OUTPUT:
        summary = f"Only the output differs, {amount}: look after the last layer with weights."
    else:
        other = f" (in Flax, {pair.flax_name!r})" * (pair.flax_name != pair.torch_name)
        summary = f"{pair.torch_name!r}{other} is the first layer that differs, {amount}."
        summary += f" {_cause(pair.expected, pair.got, tolerance)}"
    return Comparison(pair.torch_name, layers, skipped, summary + note)


def _agreeing(layers: list[LayerError], tolerance: float) -> int:
    return next((i for i, layer in enumerate(layers) if layer.error > tolerance), len(layers))


def _cause(expected: Call, got: Call, tolerance: float) -> str:
    if expected.inputs and _error(expected.inputs, got.inputs) > tolerance:
        in_order = ([np.sort(x, axis=None) for x in call.inputs] for call in (expected, got))
        if _error(*in_order) <= tolerance:
            return "Its input has the same values in another order: see interop.Flattened."
        return "So does its input: look at the steps without weights just before it."
    if None not in (expected.epsilon, got.epsilon) and expected.epsilon != got.epsilon:
        return f"Its epsilon is {expected.epsilon} in torch and {got.epsilon} in Flax."
    return "Its input agrees: look at its weights and its settings."


def _error(expected: list[np.ndarray], got: list[np.ndarray]) -> float:
    """Between torch's first array and whichever of Flax's is nearest, as they order them freely."""
    if not expected:
        return 0.0
    wanted = expected[0].astype(np.promote_types(expected[0].dtype, np.float32))
    forms = [wanted, np.moveaxis(wanted, 1, -1)] if wanted.ndim > 2 else [wanted]
    if wanted.ndim == 3:  # torch may put time before the batch
        forms.append(wanted.swapaxes(0, 1))
    # A few huge values, such as those of masked logits, must not hide the others.
    sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
    scale = sizes[sizes <= 1e3 * max(np.quantile(sizes, 0.1), 1)].max() if sizes.size else 1
    errors = [math.inf]
    for x in got:
        for form in forms:
            if x.size == form.size and (x.shape == form.shape or x.ndim != form.ndim):
                errors.append(_largest_gap(form, x.reshape(form.shape), scale))
    return min(errors)


def _largest_gap(wanted: np.ndarray, got: np.ndarray, scale: float) -> float:
    with np.errstate(invalid="ignore"):
        gaps = np.where(wanted == got, 0, np.abs(wanted - got) / np.maximum(np.abs(wanted), scale))
    return math.inf if np.isnan(gaps).any() else float(gaps.max(initial=0))
