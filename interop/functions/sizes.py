"""The sizes of inputs for which an exported graph holds."""

from typing import Any

import torch


class Sizes:
    """Export notes each test that the module made of a dynamic size, and took one side of."""

    def __init__(self, examples: list[torch.Tensor], ranges: dict[Any, Any]) -> None:
        symbolic: list[Any] = [
            size for x in examples for size in x.shape if isinstance(size, torch.SymInt)
        ]
        self.shapes = [tuple(map(_expression, x.shape)) for x in examples]
        guards = symbolic[0].node.shape_env.guards if symbolic else []
        self._conditions = [guard.expr for guard in guards]
        self._conditions += [size >= 2 for size in map(_expression, symbolic)]
        for size, bounds in ranges.items():
            self._conditions += [size >= bounds.lower, size <= bounds.upper]

    def misfit(self, shapes: list[tuple[int, ...]]) -> tuple[int, str] | None:
        """The number of an input whose shape does not fit, and what it would have to be."""
        known = self._known(shapes)
        for i, (shape, wanted) in enumerate(zip(shapes, self.shapes, strict=True)):
            if shape != tuple(x if isinstance(x, int) else x.subs(known) for x in wanted):
                return i, str(wanted)
        return None

    def unmet(self, shapes: list[tuple[int, ...]]) -> tuple[int, str] | None:
        """The same, for shapes that fit, but that would take the other side of a test."""
        known = self._known(shapes)
        for condition in self._conditions:
            if condition.free_symbols <= known.keys() and not condition.subs(known):
                uses = (condition.free_symbols.intersection(shape) for shape in self.shapes)
                i = next((i for i, used in enumerate(uses) if used), 0)
                return i, f"{self.shapes[i]} with {condition}"
        return None

    def _known(self, shapes: list[tuple[int, ...]]) -> dict[Any, int]:
        known: dict[Any, int] = {}
        for shape, wanted in zip(shapes, self.shapes, strict=True):
            for size, own in zip(shape, wanted, strict=False):
                if getattr(own, "is_Symbol", False):
                    known.setdefault(own, size)
        return known


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size
