"""Published models, and small random ones from diffusers. SmolLM2 is in `test_function.py`."""

import warnings

import jax
import numpy as np
import pytest
import torch
import transformers

import interop

IDS = torch.tensor([[101, 1996, 3712, 2003, 2630, 1012]])
PADDED = {"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0]])}


def image():
    return {"pixel_values": torch.rand(1, 3, 224, 224)}


MODELS = {
    "openai-community/gpt2": ("CausalLM", lambda: {"input_ids": IDS}),
    "google-bert/bert-base-uncased": ("MaskedLM", lambda: PADDED),
    "google-t5/t5-small": ("Seq2SeqLM", lambda: PADDED | {"decoder_input_ids": IDS[:, :4]}),
    "google/vit-base-patch16-224": ("ImageClassification", image),
    "microsoft/resnet-50": ("ImageClassification", image),
    "openai/whisper-tiny": (
        "SpeechSeq2Seq",
        lambda: {"input_features": torch.rand(1, 80, 3000), "decoder_input_ids": IDS},
    ),
}


@torch.no_grad()
def assert_matches(module, **inputs):
    fn, weights = interop.to_function(module.eval(), kwargs=inputs)
    got, want = jax.jit(fn)(weights, **interop.to_jax(inputs)), module(**inputs)
    assert type(got) is type(want)
    np.testing.assert_allclose(got[0], want[0], atol=1e-3, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize("name", MODELS)
def test_real_weights(name):
    torch.manual_seed(0)
    kind, inputs = MODELS[name]
    loader = getattr(transformers, f"AutoModelFor{kind}")
    assert_matches(loader.from_pretrained(name, dtype=torch.float32), **inputs())


@pytest.fixture
def diffusers():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        import diffusers

        yield diffusers


def test_a_unet(diffusers):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
    )
    text = torch.randn(2, 5, 8)
    assert_matches(
        unet, sample=torch.randn(2, 4, 8, 8), timestep=torch.tensor(7), encoder_hidden_states=text
    )


def test_a_video_vae_with_channels_last(diffusers):
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=2, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
    )
    for parameter in (p for p in vae.parameters() if p.ndim == 5):
        parameter.data = parameter.data.contiguous(memory_format=torch.channels_last_3d)
    video = torch.randn(1, 3, 5, 8, 8).contiguous(memory_format=torch.channels_last_3d)
    assert_matches(vae, sample=video)
