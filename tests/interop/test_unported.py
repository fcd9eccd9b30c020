import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import interop
import jaxcache as jc
from interop import unported
from tests import llamas

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "cohere": GROUPED,
    "falcon": {},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["local"], 1]], "window_size": 6},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "minicpm3": {"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 16, "scale_emb": 1},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3},
    "phi3": GROUPED | {"sliding_window": 6},
}
PROMPT = list(range(5, 14))


def saved(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_with_no_port_gives_transformers_tokens(kind, tmp_path, exact_products):
    theirs = saved(tmp_path, kind, **FAMILIES[kind])
    model = jc.transforms.deploy(factory=interop.model_factory(tmp_path), check=False)
    assert jc.report(model.params).device_bytes == 0
    params, step = jc.onload(model.params), model.step
    wanted, cache, text = llamas.greedy(theirs, PROMPT, 8), model.init_cache(1, 32), list(PROMPT)
    for start, stop in [(0, 9), *((i, i + 1) for i in range(9, 16))]:
        positions = np.r_[[-1] * (9 - stop + start), start:stop].astype(int)[None]
        logits, cache = step(params, cache, np.take(text, positions), positions, last_only=True)
        np.testing.assert_allclose(logits[0, 0], llamas.logits(theirs, text)[-1], atol=2e-4)
        text.append(int(np.argmax(logits)))
    assert text[9:] == wanted
    assert model.report["absorb_latents"].info.num_matches == (kind == "minicpm3")


@pytest.mark.hub
def test_the_command_runs_gpt2():
    name, prompt = "openai-community/gpt2", "The capital of France is"
    command = [sys.executable, "-c", "from interop.cli import main; main()", "generate", name]
    printed = subprocess.check_output(
        [*command, "--prompt", prompt, "--max-new-tokens=12", "--json"]
    )
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    wanted = llamas.greedy(transformers.AutoModelForCausalLM.from_pretrained(name), ids, 12)
    assert json.loads(printed)["token_ids"] == wanted


def test_a_config_is_read_as_transformers_wrote_it(tmp_path):
    config = transformers.Mamba2Config(time_step_limit=(0.0, float("inf")))
    config.save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert unported._with_floats(written)["time_step_limit"] == list(config.time_step_limit)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": "two"}))
    with pytest.raises(ValueError, match="n_layer"):
        interop.load_model(tmp_path)


def test_a_bias_is_refused_with_transformers_line(tmp_path):
    saved(tmp_path, "bloom")
    with pytest.raises(jc.transforms.DeployError, match=r"bias.* at .*modeling_bloom\.py:\d+"):
        interop.load_model(tmp_path)
