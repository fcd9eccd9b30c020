"""RoPE's settings, as transformers 4 and 5 each write them."""

import math

from interop.configs.settings import Config, check_usual, setting, unsupported
from jaxcache.models.rope import Rope

_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


def rope_of(config: Config, given: Config, theta: float) -> Rope:
    """`given` is the object for RoPE. Version 4 writes some of its settings beside it."""
    if any(isinstance(value, dict) for value in given.values()):
        raise unsupported("rope_parameters", given, "one set for all layers")
    settings = config | given
    if (share := setting(settings, "partial_rotary_factor", 1.0)) != 1:
        raise unsupported("partial_rotary_factor", share, "1")
    theta = setting(given, "rope_theta", theta)
    kind = given.get("rope_type", given.get("type", "default"))
    if not isinstance(kind, str) or kind not in _NEEDED:
        raise unsupported("rope_type", kind, ", ".join(_NEEDED))
    if missing := [name for name in _NEEDED[kind] if given.get(name) is None]:
        raise ValueError(f"config.json asks for {kind} RoPE without {', '.join(missing)}")
    if kind in ("default", "linear"):
        return Rope(theta, setting(given, "factor", 1.0) if kind == "linear" else 1.0)
    factor, *band = (setting(given, name, 1.0) for name in _NEEDED[kind])
    longest = setting(config, "max_position_embeddings", 2048)
    trained = setting(given | config, "original_max_position_embeddings", longest)
    if kind == "llama3":
        return Rope(theta, factor, (band[0], band[1]), trained)
    check_usual(given, mscale=False, mscale_all_dim=False, truncate=True)
    turns = setting(given, "beta_slow", 1.0), setting(given, "beta_fast", 32.0)
    gain = setting(given, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rope(theta, factor, turns, trained, is_yarn=True, gain=gain)
