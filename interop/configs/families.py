"""For each `model_type`, the built-in model that runs it. Flax loads with this module."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from interop.configs.decoders import DEFAULTS, decoder_config
from interop.configs.settings import Config, activation, layer_count, setting
from jaxcache.models.decoder import Decoder
from jaxcache.models.mamba import Mamba, MambaConfig
from jaxcache.models.whisper import StackConfig, Whisper, WhisperConfig


class Family(NamedTuple):
    config: Callable[[Config, Any], Any]
    module: Callable[[Any], Any]
    end_token: Any  # for a config that names none
    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"
    first_step_inputs: tuple[str, ...] = ()
    max_length: Callable[[Any], int | None] = lambda config: None


def _mamba(config: Config, dtype: Any) -> MambaConfig:
    width, is_auto = setting(config, "hidden_size", 768), config.get("time_step_rank") == "auto"
    usual_rank = math.ceil(width / 16)
    return MambaConfig(
        vocab_size=setting(config, "vocab_size", 50280),
        width=width,
        inner_width=setting(
            config, "intermediate_size", int(setting(config, "expand", 2.0) * width)
        ),
        state_size=setting(config, "state_size", 16),
        step_rank=usual_rank if is_auto else setting(config, "time_step_rank", usual_rank),
        conv_width=setting(config, "conv_kernel", 4),
        layers=layer_count(config, "num_hidden_layers", 32),
        norm_eps=setting(config, "layer_norm_epsilon", 1e-5),
        activation=activation(config, "hidden_act", "silu"),
        bias=setting(config, "use_bias", False),
        conv_bias=setting(config, "use_conv_bias", True),
        tied_embeddings=setting(config, "tie_word_embeddings", True),
        dtype=dtype,
    )


def _whisper(config: Config, dtype: Any) -> WhisperConfig:
    width = setting(config, "d_model", 384)

    def stack(side: str, length: int) -> StackConfig:
        if width % (heads := setting(config, f"{side}_attention_heads", 6)):
            raise ValueError(f"config.json gives {heads} heads, which do not divide d_model")
        layers = layer_count(config, f"{side}_layers", 4)
        return StackConfig(layers, heads, setting(config, f"{side}_ffn_dim", 1536), length)

    return WhisperConfig(
        vocab_size=setting(config, "vocab_size", 51865),
        width=width,
        mel_bins=setting(config, "num_mel_bins", 80),
        encoder=stack("encoder", setting(config, "max_source_positions", 1500)),
        decoder=stack("decoder", setting(config, "max_target_positions", 448)),
        activation=activation(config, "activation_function", "gelu"),
        tied_embeddings=setting(config, "tie_word_embeddings", True),
        dtype=dtype,
    )


FAMILIES = {
    **{
        name: Family(decoder_config, Decoder, own["eos_token_id"]) for name, own in DEFAULTS.items()
    },
    "mamba": Family(_mamba, Mamba, 0, "backbone.embeddings.weight"),
    "whisper": Family(
        _whisper,
        Whisper,
        50256,
        embedding="model.decoder.embed_tokens.weight",
        head="proj_out.weight",
        first_step_inputs=("input_features",),
        max_length=lambda config: config.decoder.length,
    ),
}
