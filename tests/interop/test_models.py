import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import interop
import jaxcache as jc
from interop.configs.decoders import decoder_config
from interop.models import abstract_model
from tests import llamas

SCALING = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    "given",
    [
        {},
        {
            "hidden_size": 512,
            "num_attention_heads": 8,
            "num_key_value_heads": None,
            "head_dim": None,
        },
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 3e4}},
        {
            "max_position_embeddings": 131072,
            "rope_scaling": SCALING | {"original_max_position_embeddings": 8192},
        },
    ],
)
def test_settings_and_their_defaults_are_transformers_own(given):
    ours, theirs = (
        decoder_config(given, "float32"),
        transformers.LlamaConfig(**json.loads(json.dumps(given))),
    )
    names = {
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "mlp_width": "intermediate_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "norm_eps": "rms_norm_eps",
        "activation": "hidden_act",
        "qkv_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
        "tied_embeddings": "tie_word_embeddings",
    }
    assert {n: getattr(ours, n) for n in names} == {n: getattr(theirs, t) for n, t in names.items()}
    expected = LlamaRotaryEmbedding(theirs).inv_freq
    np.testing.assert_allclose(ours.rope.frequencies(ours.head_dim), expected, rtol=1e-5)


def test_a_mistral_with_layer_types_slides_only_in_those_layers(tmp_path):
    given = {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 8}
    given["layer_types"] = ["full_attention", "sliding_attention"]
    (tmp_path / "config.json").write_text(json.dumps(given))
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == "ministral"
    assert decoder_config(given, "float32").windows == (None, 8)


def test_gemma_3_takes_its_trained_length_only_from_its_rope_settings():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    given = {"rope_scaling": yarn, "original_max_position_embeddings": 64}
    ours = decoder_config({"model_type": "gemma3_text"} | given, "float32")
    theirs = Gemma3RotaryEmbedding(transformers.Gemma3TextConfig(**given))
    expected = theirs.full_attention_inv_freq
    np.testing.assert_allclose(ours.rope.frequencies(ours.head_dim), expected, rtol=1e-5)


def test_whisper_refuses_a_text_longer_than_its_table_of_positions(tmp_path):
    transformers.WhisperConfig(max_target_positions=20).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="max_length is 20"):
        jc.generate(abstract_model(tmp_path), [[1, 2]], 20)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny[0], tmp_path / "modèle de test")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "vit"}, "model_type 'vit', which is no causal language model"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "without factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "one set for all layers"),
        ({"is_causal": False}, "is_causal=False"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "a multiple of the key-value heads"),
        ({"hidden_size": "64"}, "hidden_size .* not a positive integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 6}, "9 missing: model.layers.5"),
        ({"num_hidden_layers": 4}, "9 unused: model.layers.4"),
        ({"vocab_size": 999}, r"2 misshapen: .* \(1000, 64\), not \(999, 64\)"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        interop.load_model(folder)


def test_shards_give_the_same_weights(tiny, tmp_path):
    llamas.save_tiny(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    params = interop.load_model(tmp_path).params
    assert params.keys() == tiny[1].state_dict().keys()
    for name, expected in tiny[1].state_dict().items():
        np.testing.assert_array_equal(params[name], expected)


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "different"])
def test_tied_weights_are_one_leaf_unless_they_differ(folder, stored):
    weights = load_file(folder / "model.safetensors")
    table = weights.pop("model.embed_tokens.weight")
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    if stored != "head":
        weights["model.embed_tokens.weight"] = table
    if stored == "embedding":
        del weights["lm_head.weight"]
    elif stored != "different":
        weights["lm_head.weight"] = table.clone()
    save_file(weights, folder / "model.safetensors")
    edit(folder / "config.json", tie_word_embeddings=True)
    params = interop.load_model(folder).params
    assert ("lm_head.weight" in params) == (stored == "different")
    np.testing.assert_array_equal(params["model.embed_tokens.weight"], table)


def test_dtype_and_end_tokens(folder):
    edit(folder / "config.json", dtype="bfloat16", eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=[3, 4])
    model = interop.load_model(folder)
    assert model.eos_token_ids == (3, 4)
    assert {x.dtype.name for x in jc.onload(model.params).values()} == {"bfloat16"}
    (folder / "generation_config.json").unlink()
    assert interop.load_model(folder).eos_token_ids == (7,)
    with pytest.raises(ValueError, match="dtype 'int8'"):
        interop.load_model(folder, "int8")
