"""What goes into and comes out of each layer of a Flax model, in the order that they finish."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen, nnx

from interop.weights.leaves import slots_of


class Call(NamedTuple):
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    epsilon: float | None = None  # a norm's


Calls = dict[str, list[Call]]


def variables_of(model: Any) -> Any:
    if not isinstance(model, linen.Module):
        return model
    if model.scope is None:
        raise TypeError("a linen module needs its weights: give module.bind(variables)")
    return model.variables


def record(model: Any, layers: Collection[str], args: Any, kwargs: Any) -> tuple[Any, Calls]:
    """Runs `model` for inference, and leaves it unchanged. Returns its output too."""
    calls: Calls = defaultdict(list)

    def note(name: str, module: Any, inputs: Any, outputs: Any) -> None:
        def keep(inputs: list[Any], outputs: list[Any]) -> None:
            values = ([np.asarray(x) for x in side] for side in (inputs, outputs))
            calls[name].append(Call(*values, getattr(module, "epsilon", None)))  # type: ignore[call-arg,arg-type]

        sides = [_numbers(side) for side in (inputs, outputs)]
        if any(isinstance(x, jax.core.Tracer) for side in sides for x in side):  # as in a scan
            jax.debug.callback(keep, *sides, ordered=True)
        else:
            keep(*sides)

    run = _run_linen if isinstance(model, linen.Module) else _run_nnx
    with jax.default_matmul_precision("highest"):
        output = run(model, layers, note, args, kwargs)
    jax.effects_barrier()
    return output, calls


def _numbers(tree: Any) -> list[Any]:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | np.ndarray))
    return [x for x in arrays if isinstance(x.dtype, np.dtype)]


def _run_linen(
    model: Any, layers: Collection[str], note: Callable[..., None], args: Any, kwargs: Any
) -> Any:
    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output = method(*args, **kwargs)
        if context.method_name == "__call__" and (name := ".".join(context.module.path)) in layers:
            note(name, context.module, args, output)
        return output

    module, variables = model.unbind()
    with linen.intercept_methods(intercept):
        return module.apply(variables, *args, **kwargs)


def _run_nnx(
    model: Any, layers: Collection[str], note: Callable[..., None], args: Any, kwargs: Any
) -> Any:
    (model := nnx.clone(model)).eval()
    # A module is copied on its way into a transform, so only its class can carry its name.
    named = {id(x): (name, x) for name, x in slots_of(model)[1].items() if name in layers}
    for name, module in named.values():
        if callable(module):
            object.__setattr__(module, "__class__", _recording(type(module), name, note))
    return model(*args, **kwargs)


def _recording(kind: Any, name: str, note: Callable[..., None]) -> type:
    @functools.wraps(kind.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = kind.__call__(self, *args, **kwargs)
        note(name, self, args, output)
        return output

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
