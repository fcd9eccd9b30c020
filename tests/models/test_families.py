"""Small random models of each family, made by transformers."""

import json
import wave
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import interop
import jaxcache as jc
from interop.configs.decoders import DEFAULTS, decoder_config
from jaxcache import kv
from tests import llamas

PROMPTS = [np.random.default_rng(n).integers(3, 1000, n).tolist() for n in (21, 5)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = {"head_dim": 24, "sliding_window": 8, "query_pre_attn_scalar": 9, "num_hidden_layers": 3}
QWEN = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
SETTINGS = {
    "mistral": {"sliding_window": 8},
    "qwen2": QWEN | {"rope_parameters": YARN, "max_position_embeddings": 64},
    "qwen3": QWEN | {"head_dim": 24, "attention_bias": True, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "mamba": {"use_bias": True, "state_size": 4, "initializer_range": 0.5},
}


@pytest.fixture(scope="module", params=SETTINGS)
def family(request, tmp_path_factory):
    torch.manual_seed(0)
    settings = llamas.TINY | {"num_hidden_layers": 2, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(request.param, **settings | SETTINGS[request.param])
    theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for vector in (p for p in theirs.eval().parameters() if p.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    return interop.load_model(folder), theirs


def test_logits_with_and_without_a_cache(family):
    (ours, theirs), ids, positions = family, jnp.array(PROMPTS[:1]), jnp.arange(21)[None]
    params, step, want = (
        jc.onload(ours.params),
        jax.jit(ours.step),
        llamas.logits(theirs, PROMPTS[0]),
    )
    np.testing.assert_allclose(step(params, None, ids, positions)[0][0], want, atol=2e-4)
    cache = ours.init_cache(1, 64)
    assert cache.is_sliding == (theirs.config.model_type != "mamba")
    for part in slice(0, 10), slice(10, 20):
        logits, cache = step(params, cache, ids[:, part], positions[:, part])
        np.testing.assert_allclose(logits[0], want[part], atol=2e-4)


@pytest.mark.parametrize("kind", [None, kv.Paged(4)], ids=str)
def test_greedy_tokens_past_the_window(family, kind):
    want = [llamas.greedy(family[1], prompt, 24) for prompt in PROMPTS]
    assert len(set(want[0])) > 8
    assert jc.generate(family[0], PROMPTS, 24, cache=kind, eos_token_ids=()) == want


def test_one_artifact_serves_prefill_and_decode(family):
    (ours, theirs), ids = family, np.array(PROMPTS[:1], np.int32)
    params, (leaves, treedef) = jc.onload(ours.params), jax.tree.flatten(ours.init_cache(1, 64))

    @jax.jit
    def step(leaves, tokens, positions):
        logits, cache = ours.step(
            params, treedef.unflatten(leaves), tokens, positions, last_only=True
        )
        return logits[0, 0], jax.tree.leaves(cache)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, tokens"), jnp.int32)
    exported, want = jax.export.export(step)(leaves, spec, spec), llamas.logits(theirs, PROMPTS[0])
    for part in slice(0, 20), slice(20, 21):
        logits, leaves = exported.call(
            leaves, ids[:, part], np.arange(21, dtype=np.int32)[None, part]
        )
        np.testing.assert_allclose(logits, want[part][-1], atol=2e-4)


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("given", [{}, {"use_sliding_window": True, "rope_theta": 500.0}])
def test_what_a_config_leaves_out_is_as_in_transformers(name, given):
    whole = json.loads(transformers.AutoConfig.for_model(name, **given).to_json_string(False))
    assert decoder_config({"model_type": name} | given, "float32") == decoder_config(
        whole, "float32"
    )


@pytest.mark.hub
@torch.no_grad()
def test_whisper_on_synthesised_speech():
    """`speech.wav` is eSpeak NG reading "The quick train left the station at seven."""
    name = "openai/whisper-tiny"
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    clips = [audio, audio[: len(audio) // 2]]
    features = extract(clips, sampling_rate=16_000, return_tensors="np").input_features
    ours, tokenizer = interop.load_model(name), interop.load_tokenizer(name)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    prompt, inputs = [50258, 50259, 50359, 50363], {"input_features": torch.tensor(features)}
    rows = jc.generate(ours, [prompt] * 2, 24, inputs=inputs)
    assert "left the station" in tokenizer.decode(rows[0])
    assert [row[-1] for row in rows] == [50257] * 2
    step, params = jax.jit(ours.step), jc.onload(ours.params)
    for row, own in zip(rows, features[:, None], strict=True):
        ids = np.array([prompt + row[:-1]])
        want = theirs(torch.tensor(own), decoder_input_ids=torch.tensor(ids)).logits[0].numpy()
        assert want[3:].argmax(-1).tolist() == row
    logits, _ = step(params, None, ids, np.arange(ids.size)[None], input_features=own)
    np.testing.assert_allclose(logits[0], want, atol=1e-3)
    assert jc.generate(ours, [prompt] * 2, 24, inputs=inputs, cache=kv.Paged(), max_batch=1) == rows
    beams = jc.generate(ours, [prompt] * 2, 24, inputs=inputs, num_beams=2)
    assert ["station" in tokenizer.decode(row) for row in beams] == [True, False]
    assert ours.init_cache(1, 64).capacity == 64
    with pytest.raises(ValueError, match=r"needs inputs=\{'input_features'"):
        jc.generate(ours, [prompt])
    with pytest.raises(ValueError, match="has 2 rows, for 1 prompts"):
        jc.generate(ours, [prompt], inputs=inputs, cache=kv.Paged())
