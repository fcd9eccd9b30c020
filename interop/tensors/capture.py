"""Recording what one layer of a model is called with."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

import jaxcache as jc
from jaxcache.memory.progress import batches_bar


class _Reached(BaseException):
    """Ends a forward pass. It is no `Exception`, which the model might catch."""


def capture_inputs(
    model: torch.nn.Module,
    layer: torch.nn.Module | str,
    batches: Iterable[Any],
    *,
    progress: bool = True,
    **options: Any,
) -> jc.IntermediatesCache:
    """For each batch, the arguments that `model` first calls `layer` with, by name.

    The model runs without gradients, and only as far as `layer`. A transformers cache among the
    arguments is recorded as None, so `layer(**batch)` can be called any number of times.

    Args:
        layer: A submodule of `model`, or its dotted name.
        batches: Mappings of keyword arguments, sequences of positional ones, or single tensors.
            They are moved to the device of the model's first parameter.
        options: Those of `jc.IntermediatesCache`.

    >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 2))
    >>> capture_inputs(model, model[1], [torch.tensor([-1.0, 1.0])]).fetch(0)
    {'input': tensor([0., 1.])}
    """
    module = model.get_submodule(layer) if isinstance(layer, str) else layer
    cache, signature = jc.IntermediatesCache(**options), inspect.signature(module.forward)
    device = next((parameter.device for parameter in model.parameters()), None)

    def record(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal cache
        cache = cache.append(_without_cache(signature.bind_partial(*args).arguments | kwargs))
        raise _Reached

    # First among the hooks, as those after it will run again when the layer is called.
    hook = module.register_forward_pre_hook(record, prepend=True, with_kwargs=True)
    with hook, batches_bar(batches, "Capturing", progress) as bar:
        for number, batch in enumerate(bar):
            try:
                with torch.no_grad():
                    _call(model, jc.onload(batch, device))
            except _Reached:
                continue
            raise ValueError(
                f"the model did not call this {type(module).__name__} on batch {number}"
            )
    return cache


def _call(model: torch.nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, list | tuple):
        model(*batch)
    else:
        model(batch)


def _without_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    """A live cache would grow with each call of the layer, and change what the next one sees."""
    if (caches := sys.modules.get("transformers.cache_utils")) is None:
        return arguments
    live = {name: None for name, value in arguments.items() if isinstance(value, caches.Cache)}
    return arguments | live | ({"use_cache": False} if live and "use_cache" in arguments else {})
