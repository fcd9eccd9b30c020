"""The names by which torch would call the arrays of a Flax model.

Attention and recurrent layers are known by the names of their parts, which NNX and linen share.
"""

import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple

from flax import nnx

from interop.weights.leaves import Slot, join
from interop.weights.rules import WRAPPERS

_TORCH_KEYS = {
    **dict.fromkeys(["kernel", "scale", "embedding", "negative_slope"], "weight"),
    "mean": "running_mean",
    "var": "running_var",
}
_OLD_NORM_KEYS = {"gamma": "scale", "beta": "bias"}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v"}
# For each kind of cell, the layers that read the input and the state, in torch's order of gates.
_CELLS = [
    (["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    (["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    (["ir", "iz", "in"], ["hr", "hz", "hn"]),
    (["dense_i"], ["dense_h"]),
    (["i"], ["h"]),
]
_AROUND_CELL = re.compile(r"(.*?)(?:(?:^|\.)(forward|backward)_rnn)?((?:^|\.)cell)?")
_NUMBERED = re.compile(r"(.*?)(?:^|\.|_)(\d+)")


class Part(NamedTuple):
    """What a torch tensor, or one of its equal runs of rows, goes into."""

    slot: Slot
    is_addend: bool = False  # to another tensor that fills the same slot


class Entry(NamedTuple):
    layers: tuple[str, ...]  # the Flax layers whose outputs, side by side, are the torch one's
    parts: tuple[Part, ...]


class Spellings:
    def __init__(self, slots: list[Slot], modules: dict[str, Any]) -> None:
        self._modules = modules
        self.layers: defaultdict[str, dict[str, Slot]] = defaultdict(dict)
        for slot in slots:
            self.layers[slot.layer][slot.key] = slot
        self.attention: set[str] = set()  # the projections of attention layers
        self.normed: dict[Slot, tuple[Slot, Any]] = {}  # a weight norm's scale: its kernel and axes
        self.sums: set[Slot] = set()  # the biases that stand for two of torch's
        self.gru_sums: set[Slot] = set()
        self._others: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        self._usual: dict[Slot, list[str]] = {}
        children: defaultdict[str, set[str]] = defaultdict(set)
        for name, own in list(self.layers.items()):
            if "kernel" in own:
                parent, _, child = name.rpartition(".")
                children[parent].add(child)
            elif "('kernel',)" in own or any(key.endswith("/kernel/scale") for key in own):
                self._add_weight_norm(name)
        for name, names in children.items():
            if names >= {*_PROJECTIONS, "out"}:
                self._add_attention(name)
            for inputs, states in _CELLS:
                if names == {*inputs, *states}:
                    self._add_cell(name, inputs, states)

    def find(self, name: str) -> Entry | None:
        layer, _, key = name.rpartition(".")
        if entry := self._find_in(layer, key):
            return entry
        found = [self._find_in(alike, key) for alike in self._by_loose_name.get(_loose(layer), ())]
        entries = {entry.parts: entry for entry in found if entry}
        return next(iter(entries.values())) if len(entries) == 1 else None

    def usual(self, slot: Slot) -> list[list[str]]:
        """The keys that fill `slot`, in each way of naming them. The first is as torch's layers."""
        key = _TORCH_KEYS.get(slot.key, slot.key) if self._is_stock(slot) else slot.key
        own = [[join(slot.layer, key)], [slot.name]]
        ways = [self._usual[slot], *own] if slot in self._usual else own
        return [[self._without_sequential(name) for name in ways[0]], *ways]

    def _is_stock(self, slot: Slot) -> bool:
        """A module of one's own may have a `scale` or a `mean`, as its torch twin does."""
        if slot.key == "kernel" or not isinstance(slot.module, nnx.Pytree):
            return "weight" not in self.layers[slot.layer]
        return any(kind.__module__.startswith("flax.nnx.nn.") for kind in type(slot.module).__mro__)

    def _without_sequential(self, name: str) -> str:
        parts = name.split(".")
        return ".".join(
            part
            for i, part in enumerate(parts)
            if part != "layers"
            or not isinstance(self._modules.get(".".join(parts[:i])), nnx.Sequential)
        )

    def _find_in(self, layer: str, key: str) -> Entry | None:
        if own := self.layers.get(layer):
            for spelling in _flax_keys(key):
                if spelling in own:
                    return Entry((layer,), (Part(own[spelling]),))
        return self._others[layer].get(key) if layer in self._others else None

    @functools.cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in {*self.layers, *self._others}:
            names[_loose(name)].append(name)
        return names

    def _add(self, layer: str, key: str, parts: list[Part], owner: str | None, usual: bool) -> None:
        owners = tuple(part.slot.layer for part in parts) if owner is None else (owner,)
        self._others[layer].setdefault(key, Entry(owners, tuple(parts)))
        for part in parts if usual else ():
            self._usual.setdefault(part.slot, []).append(join(layer, key))

    def _add_attention(self, name: str) -> None:
        """As `nn.MultiheadAttention`, or with the names that timm and transformers use."""
        layers = {child: self.layers[join(name, child)] for child in (*_PROJECTIONS, "out")}
        self.attention.update(join(name, child) for child in layers)
        is_fused = len({layers[child]["kernel"].value.shape for child in _PROJECTIONS}) == 1
        for flax_key, key in ("kernel", "weight"), ("bias", "bias"):
            parts = {child: Part(own[flax_key]) for child, own in layers.items() if flax_key in own}
            if parts.keys() >= _PROJECTIONS.keys():
                fused = [parts[child] for child in _PROJECTIONS]
                self._add(name, f"in_proj_{key}", fused, name, is_fused or key == "bias")
                self._add(join(name, "qkv"), key, fused, None, False)
            for child, part in parts.items():
                short = _PROJECTIONS.get(child)
                if short and key == "weight":
                    self._add(name, f"{short}_proj_weight", [part], name, not is_fused)
                for other in [f"{short}_proj"] if short else ["out_proj", "o_proj", "proj"]:
                    self._add(join(name, other), key, [part], None, other == "out_proj")

    def _add_cell(self, name: str, inputs: list[str], states: list[str]) -> None:
        """torch gives each gate two biases. Where Flax has one, it is their sum."""
        gates = [
            (self.layers[join(name, a)], self.layers[join(name, b)])
            for a, b in zip(inputs, states, strict=True)
        ]
        keys = {
            "weight_ih": [Part(a["kernel"]) for a, _ in gates],
            "weight_hh": [Part(b["kernel"]) for _, b in gates],
        }
        if all("bias" in a or "bias" in b for a, b in gates):
            keys["bias_ih"] = [Part(a.get("bias") or b["bias"]) for a, b in gates]
            keys["bias_hh"] = [
                Part(b.get("bias") or a["bias"], ("bias" in a) != ("bias" in b)) for a, b in gates
            ]
            self.sums.update(part.slot for part in keys["bias_hh"] if part.is_addend)
            width, outputs = gates[0][1]["kernel"].value.shape[-2:]
            if outputs == 3 * width and keys["bias_hh"][0].is_addend:
                self.gru_sums.add(keys["bias_hh"][0].slot)
        outer, direction, wrapped = _AROUND_CELL.fullmatch(name).groups()  # type: ignore[union-attr]
        reverse = "_reverse" * (direction == "backward")
        places = [
            (outer, f"_l0{reverse}", bool(wrapped)),
            (name, "", not wrapped),
            (outer, "", False),
        ]
        if numbered := _NUMBERED.fullmatch(outer):  # one of the layers of a deep nn.LSTM
            parent = numbered[1].removesuffix("layers").removesuffix(".")
            places.append((parent, f"_l{numbered[2]}{reverse}", False))
        for layer, suffix, is_usual in places:
            for key, parts in keys.items():
                self._add(layer, key + suffix, parts, layer, is_usual)

    def _add_weight_norm(self, name: str) -> None:
        for key, scale in list(self.layers[name].items()):
            if key == "('kernel',)":
                wrapper, inner = name.rpartition(".")[0], "layer_instance"
            else:  # linen's, whose layer is inside it, or beside it
                wrapper, inner = name, key.removesuffix("/kernel/scale")
            is_inside = join(wrapper, inner) in self.layers
            layer = join(wrapper if is_inside else wrapper.rpartition(".")[0], inner)
            if "kernel" in (own := self.layers.get(layer, {})):
                axes = getattr(self._modules.get(wrapper), "feature_axes", -1)
                self.normed[scale] = own["kernel"], axes
                slots = {"weight_g": scale, "weight_v": own["kernel"], "bias": own.get("bias")}
                place = wrapper if is_inside else layer
                for torch_key, slot in slots.items():
                    if slot is not None:
                        self._add(place, torch_key, [Part(slot)], place, True)


@functools.lru_cache(256)
def _flax_keys(key: str) -> list[str]:
    others = [name for name, spelling in _TORCH_KEYS.items() if spelling == key]
    return [key, *others, _OLD_NORM_KEYS.get(key, key)]


def _loose(layer: str) -> str:
    """Alike for torch's `blocks.0`, linen's `blocks_0` and `nnx.Sequential`'s `blocks.layers.0`."""
    layer = re.sub(r"(?<![^.])layers\.(?=\d)", "", re.sub(r"_(\d+)(?![^.])", r".\1", layer))
    return ".".join(part for part in layer.split(".") if part not in WRAPPERS)
