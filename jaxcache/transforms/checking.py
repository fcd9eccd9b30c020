"""Comparing the cached model with the original, on a short text.

Both run in fp32: 16 bits of rounding alone move SmolLM2's logits by a tenth of their spread.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache import kv
from jaxcache.graph.widening import widened
from jaxcache.kv.layer import Sizes
from jaxcache.memory.abstract import holds_values
from jaxcache.memory.sizes import Size
from jaxcache.memory.tiers import shard_bytes, tier_of
from jaxcache.streaming.plan import BudgetError
from jaxcache.streaming.stream import stream
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.parameters import spec_of
from jaxcache.transforms.refusals import DeployError

# How far each row has read after each step, in chunks and token by token.
_ENDS, _CHUNK = np.array([[0, 4, 5, 8], [0, 1, 5, 8]], np.int32), 4
_ROOM = 64 << 20  # for weights that are brought to the device, if that is enough
_QUICKLY = {"xla_backend_optimization_level": 0}  # It runs for less time than it compiles.
_TOLERANCE = 1e-3  # as a share of the spread of the logits


class _Wide(kv.Kind):
    def build(self, sizes: Sizes) -> Any:
        return kv.Full().build(sizes._replace(dtype=jnp.promote_types(sizes.dtype, jnp.float32)))


def check(module: Module, *, device_memory: Size | None = None) -> tuple[Module, Info]:
    """The matches are the tokens that were compared. Weights may lie in any tier.

    The budget that `generate` will get is not known yet, so by default the check takes little.
    """
    if not all(map(holds_values, module.params.values())):
        raise ValueError("the parameters have no values: give a factory, or check=False")
    step = _streamed(widened(module.step), module.params.values(), device_memory)
    rows, ends = np.arange(len(_ENDS)), _ENDS.clip(max=module.max_length or _ENDS.max())
    inputs = jax.tree.map(lambda x: x[rows % len(x)] if x.ndim else x, dict(module.inputs))
    positions = np.tile(np.arange(ends.max(), dtype=np.int32), (len(rows), 1))
    specs = jax.tree.map(spec_of, module.params)
    vocab = jax.eval_shape(module.step, specs, None, positions, positions, **inputs)[0].shape[-1]
    tokens = np.random.default_rng(0).integers(vocab, size=positions.shape, dtype=np.int32)
    wanted = np.asarray(step(module.params, None, tokens, positions, **inputs)[0], float)

    cache, found = module.init_cache(*tokens.shape, _Wide()), np.zeros_like(wanted)
    for start, end in itertools.pairwise(ends.T[..., None]):
        chunk = end - np.arange(_CHUNK, 0, -1, dtype=np.int32)
        chunk[chunk < start] = -1
        logits, cache = step(module.params, cache, tokens[rows[:, None], chunk], chunk, **inputs)
        found[np.nonzero(chunk >= 0)[0], chunk[chunk >= 0]] = np.asarray(logits)[chunk >= 0]
    _compare(found, wanted)
    return module, Info.of(tokens.size)


def _streamed(
    fn: Callable[..., Any], weights: Collection[Any], budget: Size | None
) -> Callable[..., Any]:
    options = _QUICKLY if jax.default_backend() == "cpu" else None
    within = functools.lru_cache(1)(functools.partial(stream, fn, compiler_options=options))
    resident = [shard_bytes(x) for x in weights if tier_of(x) == "device"]
    if budget is not None or len(resident) == len(weights):
        return within(budget)
    least = sum(resident) + _ROOM

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal least
        while True:
            try:
                return within(least)(*args, **kwargs)
            except BudgetError as error:
                least = max(error.minimum, least + least // 64)

    return run


def _compare(found: np.ndarray, wanted: np.ndarray) -> None:
    if np.isnan(wanted).any():
        raise DeployError("the original model gives NaN, so the cached one cannot be checked")
    # Tokens that the model rules out have huge logits, which must not hide the others.
    is_live = wanted > wanted.max(axis=-1, keepdims=True) - 5e3
    found, wanted = found[is_live], wanted[is_live]
    gap, spread = np.sqrt(np.square(found - wanted).mean()), wanted.std()
    if not gap <= _TOLERANCE * spread:
        raise DeployError(
            f"the cached model's logits differ from the original's by {gap:.2g}, where they spread "
            f"by {spread:.2g}. The model may use the length of the text, or the size of the batch, "
            "as a number, or a transform of your own may have changed it"
        )
