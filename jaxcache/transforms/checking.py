"""Comparing the cached model with the original, on a short text."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache.memory.abstract import holds_values
from jaxcache.memory.sizes import Size
from jaxcache.streaming.stream import stream
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.parameters import spec_of
from jaxcache.transforms.refusals import DeployError

# How many tokens each row reads in each step, as chunks and one by one.
_COUNTS = np.array([[4, 1, 3], [1, 4, 3]])
_WIDTH = 4
_QUICKLY = {"xla_backend_optimization_level": 0}  # It runs for less time than it compiles.


def check(module: Module, *, device_memory: Size | None = None) -> tuple[Module, Info]:
    """The matches are the tokens that were compared. Weights may lie in any tier."""
    if not all(map(holds_values, module.params.values())):
        raise ValueError("the parameters have no values: give a factory, or check=False")
    rows, length = len(_COUNTS), int(_COUNTS[0].sum())
    options = _QUICKLY if jax.default_backend() == "cpu" else None
    step = stream(module.step, device_memory, compiler_options=options)
    inputs = jax.tree.map(
        lambda x: x[np.arange(rows) % len(x)] if x.ndim else x, dict(module.inputs)
    )
    positions = np.tile(np.arange(length, dtype=np.int32), (rows, 1))
    outputs = jax.eval_shape(
        module.step, jax.tree.map(spec_of, module.params), None, positions, positions, **inputs
    )
    tokens = np.random.default_rng(0).integers(
        outputs[0].shape[-1], size=positions.shape, dtype=np.int32
    )
    wanted = np.asarray(step(module.params, None, tokens, positions, **inputs)[0], float)

    cache, found = module.init_cache(rows, length), np.zeros_like(wanted)
    for ends, counts in zip(_COUNTS.cumsum(axis=1).T, _COUNTS.T, strict=True):
        backs = np.arange(_WIDTH, 0, -1, dtype=np.int32)
        chunk = np.where(backs <= counts[:, None], ends[:, None] - backs, -1).astype(np.int32)
        logits, cache = step(
            module.params, cache, np.take_along_axis(tokens, chunk, 1), chunk, **inputs
        )
        found[np.nonzero(chunk >= 0)[0], chunk[chunk >= 0]] = np.asarray(logits, float)[chunk >= 0]
    _compare(found, wanted, _tolerance(module))
    return module, Info.of(tokens.size)


def _tolerance(module: Module) -> float:
    """As a share of the spread of the logits. Accelerators round the operands of fp32 products."""
    values = (x for graph in module.graphs.values() for node in graph.nodes for x in node.outputs)
    dtypes: set[Any] = {getattr(x.aval, "dtype", None) for x in values}
    if any(jnp.issubdtype(x, jnp.floating) and x.itemsize < 4 for x in dtypes if x is not None):
        return 0.1
    return 1e-3 if jax.default_backend() == "cpu" else 0.02


def _compare(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> None:
    if np.isnan(wanted).any():
        raise DeployError("the original model gives NaN, so the cached one cannot be checked")
    # Tokens that the model rules out have huge logits, which must not hide the others.
    is_ruled_out = wanted < wanted.max(axis=-1, keepdims=True) - 5e3
    wanted = np.where(is_ruled_out, np.nan, wanted)
    spread = np.sqrt(np.nanvar(wanted, axis=-1).mean())
    gap = np.sqrt(np.square((found - wanted)[~is_ruled_out]).mean())
    if not gap <= tolerance * spread:
        raise DeployError(
            f"the cached model's logits differ from the original's by {gap:.2g}, where they spread "
            f"by {spread:.2g}. The model may use the length of the text, or the size of the batch, "
            "as a number"
        )
