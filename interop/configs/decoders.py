"""The families that `Decoder` serves. Missing settings take transformers' defaults."""

from typing import Any

from interop.configs.rope import rope_of
from interop.configs.settings import (
    Config,
    activation,
    check_usual,
    layer_count,
    optional,
    setting,
    unsupported,
)
from jaxcache.models.decoder import DecoderConfig
from jaxcache.models.rope import Rope

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "eos_token_id": 2,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
}
_GEMMA = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
DEFAULTS: dict[str, Config] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": _GEMMA
    | {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
    },
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
}


def decoder_config(given: Config, dtype: Any) -> DecoderConfig:
    family = given.get("model_type", "llama")
    defaults = DEFAULTS[family]
    config, is_gemma = defaults | given, family.startswith("gemma")

    def size(name: str) -> int:
        return setting(config, name, defaults[name])

    def cap(name: str) -> float | None:
        return None if config.get(name) is None else setting(config, name, 1.0)

    width, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads = setting(config, "num_key_value_heads", heads)
    head_dim = setting(config, "head_dim", width // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json gives {heads} heads of size {head_dim} and {kv_heads} key-value heads: "
            "the size must be even, and the heads a multiple of the key-value heads"
        )
    check_usual(config, is_causal=True, use_bidirectional_attention=False, per_layer_config=False)
    bias = family not in ("mistral", "qwen2") and setting(config, "attention_bias", False)
    rope, window_rope = _ropes(family, config)
    return DecoderConfig(
        vocab_size=size("vocab_size"),
        width=width,
        mlp_width=size("intermediate_size"),
        windows=_windows(family, config, layer_count(config, "num_hidden_layers", 32)),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=setting(config, "rms_norm_eps", 1e-6),
        activation=activation(config, "hidden_activation", "gelu_pytorch_tanh")
        if is_gemma
        else activation(config, "hidden_act", "silu"),
        rope=rope,
        window_rope=window_rope,
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family == "llama" and setting(config, "mlp_bias", False),
        qk_norm=family in ("qwen3", "gemma3_text"),
        is_gemma=is_gemma,
        query_scale=setting(config, "query_pre_attn_scalar", 256.0) ** -0.5 if is_gemma else None,
        # Gemma 3's config has this setting too, but its attention does not apply it.
        attention_cap=cap("attn_logit_softcapping") if family == "gemma2" else None,
        logit_cap=cap("final_logit_softcapping") if is_gemma else None,
        tied_embeddings=setting(config, "tie_word_embeddings", False),
        dtype=dtype,
    )


def _windows(family: str, config: Config, count: int) -> tuple[int | None, ...]:
    is_qwen = family.startswith("qwen")
    if family == "llama" or (is_qwen and not setting(config, "use_sliding_window", False)):
        return (None,) * count
    window = optional(config, "sliding_window", 4096)
    if types := setting(config, "layer_types", []):
        if len(types) != count or any(
            x not in ("full_attention", "sliding_attention") for x in types
        ):
            raise unsupported("layer_types", types, "full_attention or sliding_attention, for each")
        slides = [kind == "sliding_attention" for kind in types]
    elif family == "mistral":  # Only Ministral's has `layer_types`.
        slides = [True] * count
    elif is_qwen:
        first = config.get("max_window_layers") != 0 and setting(config, "max_window_layers", 28)
        slides = [i >= first for i in range(count)]
    else:
        period = 2 if family == "gemma2" else setting(config, "sliding_window_pattern", 6)
        slides = [(i + 1) % period > 0 for i in range(count)]
    return tuple(window if is_sliding else None for is_sliding in slides)


def _ropes(family: str, config: Config) -> tuple[Rope, Rope | None]:
    scaling = setting(config, "rope_scaling", {})
    parameters = setting(config, "rope_parameters", {})
    if family != "gemma3_text":
        return rope_of(config, scaling or parameters, setting(config, "rope_theta", 1e4)), None
    whole = setting(parameters, "full_attention", {}) | scaling
    local = setting(parameters, "sliding_attention", {})
    # Settings for one type of layer take no trained length from beside them.
    config = {name: x for name, x in config.items() if name != "original_max_position_embeddings"}
    return (
        rope_of(config, whole, setting(config, "rope_theta", 1e6)),
        rope_of(config, local, setting(config, "rope_local_base_freq", 1e4)),
    )
