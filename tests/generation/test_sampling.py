import jax
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from jaxcache.generation.sampling import Sampler


@pytest.mark.parametrize("top_k", [None, 1, 7, 5000])
@pytest.mark.parametrize("top_p", [None, 0.01, 0.5, 0.9])
def test_filters_keep_what_transformers_keeps(top_k, top_p):
    logits = np.random.default_rng(0).standard_normal((8, 300), np.float32) * 3
    logits -= logits.max(axis=1, keepdims=True)
    expected = torch.tensor(logits)
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    if top_p:
        expected = TopPLogitsWarper(top_p)(None, expected)
    np.testing.assert_array_equal(Sampler.of(1, top_k, top_p, 0).filter(logits), expected)


def test_draws_follow_the_tempered_distribution():
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    logits = np.tile(np.log(probabilities, dtype=np.float32), (20_000, 1))
    tokens = Sampler.of(2, 3, None, 0)(logits, np.zeros(20_000, np.int32))[:, 0]
    expected = np.sqrt(probabilities) * [1, 1, 1, 0]
    np.testing.assert_allclose(
        np.bincount(tokens, minlength=4) / 20_000, expected / expected.sum(), atol=0.015
    )


def test_greedy_takes_the_first_of_equals_and_flags_what_is_not_finite():
    logits = np.array([[1, 3, 3], [1, np.nan, 2], [-np.inf] * 3, [-np.inf, -np.inf, 0]], np.float32)
    assert jax.jit(Sampler())(logits, np.zeros(4, np.int32))[:, 0].tolist() == [1, -1, -1, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("top_k", 0), ("top_p", 0), ("seed", -1)],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Sampler.of(**{"temperature": 1, "top_k": None, "top_p": None, "seed": 0, name: value})
