"""A transformers `config.json` as a `LlamaConfig`. What is not implemented is refused by name."""

from typing import Any

from jaxcache.models.llama import LlamaConfig
from jaxcache.models.rope import Rope

_MAX_LAYERS = 1024
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def llama_config(config: dict[str, Any], dtype: Any) -> LlamaConfig:
    """Missing settings take the defaults of transformers' `LlamaConfig`."""
    width = _setting(config, "hidden_size", 4096)
    heads = _setting(config, "num_attention_heads", 32)
    kv_heads = _setting(config, "num_key_value_heads", heads)
    head_dim = _setting(config, "head_dim", width // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json gives {heads} heads of size {head_dim} and {kv_heads} key-value heads: "
            "the size must be even, and the heads a multiple of the key-value heads"
        )
    if (layers := _setting(config, "num_hidden_layers", 32)) > _MAX_LAYERS:
        raise _unsupported("num_hidden_layers", layers, f"up to {_MAX_LAYERS}")
    activation = _setting(config, "hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise _unsupported("hidden_act", activation, ", ".join(_ACTIVATIONS))
    return LlamaConfig(
        vocab_size=_setting(config, "vocab_size", 32000),
        width=width,
        mlp_width=_setting(config, "intermediate_size", 11008),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=_setting(config, "rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[activation],
        rope=_rope(config),
        attention_bias=_setting(config, "attention_bias", False),
        mlp_bias=_setting(config, "mlp_bias", False),
        tied_embeddings=_setting(config, "tie_word_embeddings", False),
        dtype=dtype,
    )


def _rope(config: dict[str, Any]) -> Rope:
    # transformers 4 writes `rope_scaling` beside `rope_theta`; 5 puts all in `rope_parameters`.
    given = _setting(config, "rope_scaling", {}) or _setting(config, "rope_parameters", {})
    settings = config | given
    if (share := _setting(settings, "partial_rotary_factor", 1.0)) != 1:
        raise _unsupported("partial_rotary_factor", share, "1")
    theta = _setting(settings, "rope_theta", 10_000.0)
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "default":
        return Rope(theta)
    if kind not in ("linear", "llama3"):
        raise _unsupported("rope_type", kind, "default, linear, llama3")
    names = ("factor", "low_freq_factor", "high_freq_factor") if kind == "llama3" else ("factor",)
    if missing := [name for name in names if given.get(name) is None]:
        raise ValueError(f"config.json asks for {kind} RoPE without {', '.join(missing)}")
    factor, *band = (_setting(given, name, 1.0) for name in names)
    if kind == "linear":
        return Rope(theta, factor)
    longest = _setting(config, "max_position_embeddings", 2048)
    trained = _setting(given | config, "original_max_position_embeddings", longest)
    return Rope(theta, factor, (band[0], band[1]), trained)


def _setting(config: dict[str, Any], name: str, default: Any) -> Any:
    """`config[name]`, checked to be of the kind that `default` is. Numbers must be positive."""
    if (value := config.get(name)) is None:
        return default
    kinds = (int, float) if isinstance(default, float) else (type(default),)
    if type(value) not in kinds or (type(value) in (int, float) and not value > 0):
        wanted = {int: "a positive integer", float: "a positive number", bool: "true or false"}
        wanted |= {str: "a string", dict: "an object"}
        raise ValueError(f"{name} in config.json is {value!r}, not {wanted[type(default)]}")
    return value


def _unsupported(name: str, value: Any, supported: str) -> ValueError:
    return ValueError(f"{name}={value!r} in config.json is not supported (only: {supported})")
