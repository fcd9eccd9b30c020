"""What a config says of any model's checkpoint: its dtype, its end tokens, and its weights."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from interop.source import Source
from jaxcache import Stored

DTYPES = ("bfloat16", "float16", "float32")

_NAMES_SHOWN = 8


def dtype_for(
    source: Source, config: dict[str, Any], dtype: Any, stored: Any = "float32"
) -> np.dtype:
    """`dtype`, else the config's, else the `stored` one."""
    if config.get("quantization_config"):
        raise ValueError(f"{source} has a quantization_config: quantized weights are not supported")
    dtype = dtype or config.get("dtype") or config.get("torch_dtype") or stored
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"dtype {name!r} is not one of {', '.join(DTYPES)}")
    return jnp.dtype(name)


def end_tokens(source: Source, config: dict[str, Any], default: Any) -> tuple[int, ...]:
    ids = source.json("generation_config.json", required=False).get("eos_token_id")
    if ids is None:
        ids = config.get("eos_token_id", default)
    ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id of {source} is {ids!r}, not token ids")
    return tuple(ids)


def fitted(source: Source, arrays: dict[str, Stored], specs: Mapping[str, Any]) -> dict[str, Any]:
    """`arrays`, unread, in the order and the dtypes of `specs`."""
    both = [(name, x, specs[name]) for name, x in arrays.items() if name in specs]
    faults = {
        "missing": [name for name in specs if name not in arrays],
        "unused": [name for name in arrays if name not in specs],
        "misshapen": [
            f"{name} is {x.shape}, not {spec.shape}"
            for name, x, spec in both
            if x.shape != spec.shape
        ],
        "not floating-point": [name for name, x, spec in both if _is_float(spec) > _is_float(x)],
    }
    listed = []
    for fault, names in faults.items():
        shown = names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN)
        listed += [f"{len(names)} {fault}: {', '.join(shown)}"] if names else []
    if listed:
        raise ValueError(f"the weights of {source} do not match its config; {'; '.join(listed)}")
    return {name: arrays[name].astype(spec.dtype) for name, spec in specs.items()}


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
