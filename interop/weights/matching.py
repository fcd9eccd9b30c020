"""Which rows of which keys go where in a model. Loading and saving follow the same answer."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from interop.weights.arrangements import Arrangement, Shape, UnknownLayout, arrangement_of
from interop.weights.faults import Faults
from interop.weights.leaves import Slot
from interop.weights.rules import Renamed, Rules
from interop.weights.sources import DeclaredLayouts, Layout, Layouts, Weights
from interop.weights.spellings import Spellings
from jaxcache.memory.views import are_equal

# torch's count of batches, which only its cumulative average reads.
COUNTER = "num_batches_tracked"


@dataclasses.dataclass(eq=False, slots=True)
class Route:
    """Some rows of a key, and the same rows of one layer of a slot, both in torch's layout."""

    key: str
    slot: Slot
    at: Renamed
    is_addend: bool
    layout: Layout | None
    arrangement: Arrangement
    rows: int = 0
    key_row: int = 0
    slot_row: int = 0

    @property
    def is_whole(self) -> bool:
        return not (self.at.split or self.at.fuse)

    @property
    def is_turned(self) -> bool:
        """Whether the key is [in, out], so that its columns are what is called rows here."""
        return self.layout == "conv1d" and self.arrangement.is_matrix


class Matching:
    """Raises one error for all that does not fit."""

    def __init__(
        self,
        slots: list[Slot],
        spellings: Spellings,
        weights: Weights,
        rules: Rules,
        layouts: Layouts,
        *,
        optional: Collection[int] = (),
        is_saving: bool = False,
    ) -> None:
        self.by_key: defaultdict[str, list[Route]] = defaultdict(list)
        # By `Slot.identity`. Of several keys that hold the same values, only the first is here.
        self.by_slot: defaultdict[int, list[Route]] = defaultdict(list)
        self.magnitudes: dict[str, str] = {}  # weight norm's g for each v that it is folded into
        self.arrays = dict(weights.arrays)
        self._spellings, self._weights, self._rules = spellings, weights, rules
        self._layouts, self._faults = DeclaredLayouts(layouts), Faults()
        self._is_saving = is_saving  # then the keys' values do not matter
        self._refused: set[int] = set()
        self._layer_numbers: dict[str, list[list[int]]] = {}

        strays = {key: names for key in weights.names if (names := self._route(key))}
        self._fold_weight_norms(strays)
        filled = set(self.by_slot)
        for key, kept in weights.omitted.items():
            entries = [spellings.find(at.name) for at in rules.apply(key)]
            if entries and all(e and e.parts[0].slot.identity not in filled for e in entries):
                self.arrays[key] = self.arrays[kept]
                self._route(key)
        self._note_unused(strays)
        for slot in slots:
            if not any(slot.identity in known for known in (self.by_slot, optional, self._refused)):
                self._note_missing(slot)
        for routes in self.by_slot.values():
            self._fit_slot(routes)
        for key, routes in self.by_key.items():
            self._fit_key(key, routes)
        self._doubt_squares()
        for glob in sorted(self._layouts.unused):
            self._faults.refused.append(f"{glob!r} in layouts matches no key that it could reorder")
        self._faults.check(weights.names, (slot.name for slot in slots), rules.unmatched)

    def _route(self, key: str, names: list[Renamed] | None = None) -> list[Renamed]:
        """Returns the names that lead nowhere."""
        strays, shape = [], self._shape(key)
        for at in self._rules.apply(key) if names is None else names:
            glob, declared = self._layouts.of(key, self._rules.plain(key), at.name)
            if (entry := self._spellings.find(at.name)) is None:
                strays.append(at)
                continue
            layout, count = declared or self._weights.layout(key), len(entry.parts)
            for i, (slot, is_addend) in enumerate(entry.parts):
                part = at._replace(split=(*at.split, (i, count))) if count > 1 else at
                try:
                    found = arrangement_of(slot, len(at.stack), layout, shape, self._spellings)
                except UnknownLayout as error:
                    self._faults.refused.append(f"{key!r} cannot fill {slot.name!r}: {error}")
                    self._refused.add(slot.identity)
                    continue
                if found.axes:
                    self._layouts.unused.discard(glob)
                self.by_key[key].append(route := Route(key, slot, part, is_addend, layout, found))
                self.by_slot[slot.identity].append(route)
        return strays

    def _fold_weight_norms(self, strays: dict[str, list[Renamed]]) -> None:
        plain = {self._rules.plain(key): key for key in strays}
        for name, key in plain.items():
            if name.endswith("_v") and (magnitude := plain.get(f"{name[:-2]}_g")):
                g, v = self.arrays[magnitude].shape, self.arrays[key].shape
                if g and (
                    len(g) != len(v) or any(a not in (1, b) for a, b in zip(g, v, strict=True))
                ):
                    continue
                self.magnitudes[key] = magnitude
                del strays[magnitude]
                if not (left := self._route(key, self._rules.apply(name[:-2]))):
                    del strays[key]
                else:
                    strays[key] = left

    def _note_unused(self, strays: dict[str, list[Renamed]]) -> None:
        used = {self.arrays[key].key for key in self.by_key if key in self.arrays} if strays else ()
        for key, names in strays.items():
            is_tied = key in self.arrays and self.arrays[key].key in used
            if key in self.by_key or not (self._is_saving or is_tied or key.endswith(COUNTER)):
                for at in names:
                    renamed = f", renamed to {at.name!r}" * (at.name != key)
                    self._faults.unused.append((at.name, f"{key!r} {self._shape(key)}{renamed}"))
                self.by_key.pop(key, None)

    def _note_missing(self, slot: Slot) -> None:
        names = self._spellings.usual(slot)[0]
        line = f"{' and '.join(map(repr, names))}, for {slot.name!r} {slot.value.shape}"
        self._faults.missing.append((names[0], line))

    def _shape(self, key: str) -> Any:
        return self.arrays[key].shape if key in self.arrays else None

    def _rows_first(self, route: Route) -> Any:
        shape = self._shape(route.key)
        return shape[::-1] if shape and route.is_turned else shape

    def _fit_slot(self, routes: list[Route]) -> None:
        slot, at = routes[0].slot, routes[0].at
        is_sum = slot in self._spellings.sums and at.name.rpartition(".")[2] != "bias"
        if len(routes) == 1 and routes[0].is_whole and not (at.stack or is_sum):
            return
        routes.sort(key=lambda route: (route.at.stack, route.is_addend, route.at.fuse))
        self._check_stack(slot, [route.at.stack for route in routes])
        distinct = []
        for _, group in itertools.groupby(routes, lambda route: (route.at.stack, route.is_addend)):
            distinct += self._fit_layer(list(group))
        routes[:] = distinct
        if is_sum and 2 * sum(route.is_addend for route in routes) != len(routes):
            self._note_missing(slot)

    def _check_stack(self, slot: Slot, stacks: list[Shape]) -> None:
        numbers = [sorted(set(axis)) for axis in zip(*stacks, strict=False)]
        counts = tuple(map(len, numbers))
        is_even = len(set(map(len, stacks))) == 1 and len(set(stacks)) == math.prod(counts)
        # With a number left out, each later layer would land in the wrong place.
        is_even &= all(len({b - a for a, b in itertools.pairwise(axis)}) < 2 for axis in numbers)
        is_even &= not numbers or self._layer_numbers.setdefault(slot.layer, numbers) == numbers
        if not is_even or counts != slot.value.shape[: len(counts)]:
            found = " × ".join(", ".join(map(str, axis)) for axis in numbers)
            self._faults.misshapen.append(
                f"{slot.name!r} is {slot.value.shape}, and the checkpoint has it for layers {found}"
            )

    def _fit_layer(self, routes: list[Route]) -> list[Route]:
        """Gives each route its rows of the slot. Returns those that do not repeat another."""
        distinct: list[Route] = []
        wanted, row = (*routes[0].arrangement.torch_shape, 1)[0], 0
        for route in routes:
            shares = math.prod(count for _, count in route.at.split)
            route.rows = (*self._rows_first(route), 1)[0] // shares if route.at.fuse else wanted
            if distinct and (last := distinct[-1]).at.fuse == route.at.fuse:
                route.slot_row = last.slot_row
                if not self._is_saving and not (
                    last.at.split == route.at.split
                    and are_equal(self.arrays[last.key], self.arrays[route.key])
                ):
                    self._faults.ambiguous.append(
                        f"{last.key!r} and {route.key!r} differ, and both fill {route.slot.name!r}"
                    )
                continue
            route.slot_row, row = row, row + route.rows
            distinct.append(route)
        if row != wanted:
            keys = " + ".join(f"{route.key!r} {self._shape(route.key)}" for route in distinct)
            self._faults.misshapen.append(
                f"{keys} give {row} rows, and {routes[0].slot.name!r} takes {wanted}"
            )
        return distinct

    def _fit_key(self, key: str, routes: list[Route]) -> None:
        first, shape = routes[0], self._rows_first(routes[0])
        if first.is_whole:
            wanted = first.arrangement.torch_shape
            fits = shape is None or first.arrangement.accepts(shape)
        else:
            routes.sort(key=lambda route: route.at.split)
            rests, row = {route.arrangement.torch_shape[1:] for route in routes}, 0
            for route in routes:
                route.key_row, row = row, row + route.rows
            wanted = (row, *first.arrangement.torch_shape[1:])
            fits = len(rests) == 1 and shape in (None, wanted)
        if not fits:
            names = " + ".join(dict.fromkeys(repr(route.slot.name) for route in routes))
            line = f"{key!r} is {self._shape(key)}, and {names} takes "
            line += str(wanted[::-1] if first.is_turned else wanted)
            if first.arrangement.is_matrix and shape[::-1] == wanted:
                line += f"; is its layout {'linear' if first.is_turned else 'conv1d'!r}?"
            self._faults.misshapen.append(line)
        elif self._is_saving:
            pass
        elif _is_quantized(found := self.arrays[key].dtype, first.slot):
            self._faults.refused.append(f"{key!r} is {found}: quantized weights are not supported")
        elif first.is_addend and first.slot in self._spellings.gru_sums:
            self._check_gru_bias(first)

    def _check_gru_bias(self, route: Route) -> None:
        """The reset gate scales the last third of the hidden bias, so that cannot be added in."""
        bias = self.arrays[route.key]
        if bias.read()[2 * bias.size // 3 :].any():
            self._faults.refused.append(
                f"{route.key!r} has a bias inside the reset gate, and nnx.GRUCell has none: give "
                "the cell a dense_h = nnx.Linear(hidden, 3 * hidden), which has a bias"
            )

    def _doubt_squares(self) -> None:
        """A square matrix fits either way, so one other that is [in, out] casts doubt on all."""
        matrices = [routes for routes in self.by_key.values() if routes[0].arrangement.is_matrix]
        squares, turned = [], []
        for first, *others in matrices:
            shape, wanted = self._shape(first.key), first.arrangement.torch_shape
            if shape is None or len(shape) != 2:
                continue
            rows = wanted[0] if first.is_whole else first.rows + sum(x.rows for x in others)
            if shape[0] == shape[1]:
                squares += [first.key] * (first.layout is None)
            elif first.is_turned or (first.layout is None and shape == (wanted[1], rows)):
                turned.append(first.key)
        for key in squares if turned else ():
            self._faults.ambiguous.append(
                f"{key!r} is square, and {turned[0]!r} is [in, out]: say in layouts whether it is "
                "'linear' or 'conv1d'"
            )


def _is_quantized(found: Any, slot: Slot) -> bool:
    if found == slot.value.dtype or slot.key not in ("kernel", "embedding", "weight"):
        return False
    return jnp.issubdtype(slot.value.dtype, jnp.inexact) and not jnp.issubdtype(found, jnp.inexact)
