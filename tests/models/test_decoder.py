import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import interop
import jaxcache as jc
from tests import llamas

PROMPT = np.random.default_rng(0).integers(0, 1000, 40).tolist()

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def forward(model, params=None):
    params = jc.onload(model.params) if params is None else params
    return jax.jit(model.step)(params, None, jnp.array([PROMPT]), jnp.arange(40)[None])[0][0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": None},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "rms_norm_eps": 0.01},
        {"hidden_act": "gelu", "rope_parameters": LLAMA3},
        {
            "hidden_act": "gelu_pytorch_tanh",
            "rope_parameters": {"rope_type": "linear", "factor": 3.0},
        },
        {"hidden_act": "relu", "num_key_value_heads": 1},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_logits_match_transformers(tmp_path, settings):
    reference = llamas.save_tiny(tmp_path, **settings)
    logits = forward(interop.load_model(tmp_path))
    np.testing.assert_allclose(logits, llamas.logits(reference, PROMPT), atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_logits_are_no_further_from_fp32_than_transformers_are(tiny, dtype):
    folder, reference = tiny
    exact = llamas.logits(reference, PROMPT)
    theirs = type(reference).from_pretrained(folder, dtype=getattr(torch, dtype))
    error = np.abs(forward(interop.load_model(folder, dtype)) - exact).mean()
    assert 0 < error <= np.abs(llamas.logits(theirs, PROMPT) - exact).mean()


def test_gradients_match_transformers(tiny):
    folder, reference = tiny
    model = interop.load_model(folder)
    ours = jax.grad(lambda p: jnp.square(forward(model, p)).mean())(jc.onload(model.params))
    names, weights = zip(*reference.named_parameters(), strict=True)
    theirs = torch.autograd.grad(reference(torch.tensor([PROMPT])).logits.square().mean(), weights)
    for name, expected in zip(names, theirs, strict=True):
        np.testing.assert_allclose(ours[name], expected, atol=1e-5)


def test_last_only_gives_each_row_s_last_real_token(tiny):
    model = interop.load_model(tiny[0])
    tokens, positions = jnp.array([[-1, 5, 6], [5, 6, -1]]), jnp.array([[-1, 0, 1], [0, 1, -1]])
    logits, _ = model.step(jc.onload(model.params), None, tokens, positions, last_only=True)
    np.testing.assert_allclose(logits[:, 0], [llamas.logits(tiny[1], [5, 6])[-1]] * 2, atol=1e-4)
