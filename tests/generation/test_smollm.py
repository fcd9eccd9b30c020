"""A real checkpoint in fp32, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import interop
import jaxcache as jc
from tests import llamas

pytestmark = pytest.mark.hub

QUESTIONS = [
    "Why is the sky blue?",
    "Hi",
    "List the planets, nearest to the Sun first, with a fact each.",
]

each_tier = pytest.mark.parametrize(
    "budgets",
    [{}, {"device_memory": "256MiB"}, {"device_memory": "256MiB", "host_memory": 0}],
    ids=["resident", "host", "disk"],
)
each_batch = pytest.mark.parametrize(
    "rows", [pytest.param(1, marks=pytest.mark.slow), 3], ids=["alone", "ragged"]
)


@pytest.fixture(scope="module")
def model():
    return interop.load_model(llamas.SMOLLM, "float32")


@pytest.fixture(scope="module")
def reference():
    """Each prompt, with transformers' logits and 64 greedy tokens for it."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llamas.SMOLLM, dtype=torch.float32)
    prompts = list(map(interop.load_tokenizer(llamas.SMOLLM).chat, QUESTIONS))
    logits = [llamas.logits(theirs, prompt) for prompt in prompts]
    return prompts, logits, [llamas.greedy(theirs, prompt, 64) for prompt in prompts]


@each_tier
@each_batch
def test_logits(model, reference, budgets, rows):
    prompts, expected = reference[0][:rows], reference[1][:rows]
    width = max(map(len, prompts))
    tokens = np.array([[0] * (width - len(p)) + p for p in prompts])
    positions = np.array([[-1] * (width - len(p)) + list(range(len(p))) for p in prompts])
    run = jc.stream(model.step, **budgets)
    args = run.place(model.params, model.init_cache(rows, 64), tokens, positions)
    plan = run.plan(*args)
    assert (plan.host_bytes > 0, plan.disk_bytes > 0) == (len(budgets) == 1, len(budgets) == 2)
    for row, wanted in zip(run(*args)[0], expected, strict=True):
        np.testing.assert_allclose(row[-len(wanted) :], wanted, atol=1e-3, rtol=0)


@each_tier
@each_batch
def test_64_greedy_tokens(model, reference, budgets, rows):
    prompts, _, expected = reference
    assert jc.generate(model, prompts[:rows], 64, eos_token_ids=(), **budgets) == expected[:rows]
