import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import interop
import jaxcache as jc
from jaxcache.memory.files import File
from jaxcache.streaming import budgets
from tests import llamas

pytestmark = pytest.mark.usefixtures("small_budgets")

PROMPTS = [[5, 6, 7, 8, 9], [400], list(range(100, 130))]


@pytest.fixture(scope="module")
def model(tiny):
    return interop.load_model(tiny[0])


@pytest.fixture(scope="module")
def expected(tiny):
    return [llamas.greedy(tiny[1], prompt, 12) for prompt in PROMPTS]


@pytest.mark.parametrize(
    "limits",
    [{}, {"device_memory": "1.5MiB"}, {"device_memory": "1.5MiB", "host_memory": 0}],
    ids=["resident", "host", "disk"],
)
def test_a_ragged_batch_matches_transformers(model, expected, limits):
    assert jc.generate(model, PROMPTS, 12, eos_token_ids=(), **limits) == expected


def test_a_prompt_of_several_chunks(model, tiny):
    prompts = [np.random.default_rng(n).integers(0, 1000, n).tolist() for n in (530, 40)]
    expected = [llamas.greedy(tiny[1], prompt, 4) for prompt in prompts]
    assert jc.generate(model, prompts, 4, eos_token_ids=()) == expected


def test_the_least_budget_is_named_and_is_enough(model, expected):
    options = {"max_new_tokens": 12, "host_memory": 0, "eos_token_ids": ()}
    with pytest.raises(jc.BudgetError) as refusal:
        jc.generate(model, PROMPTS, device_memory=1000, **options)
    assert jc.generate(model, PROMPTS, device_memory=refusal.value.minimum, **options) == expected


def test_rows_end_at_their_end_token_and_tokens_come_in_order(model, expected):
    ends, seen = (expected[0][2], expected[2][5]), []
    ended = dataclasses.replace(model, eos_token_ids=ends)
    rows = jc.generate(ended, PROMPTS, 12, on_token=lambda row, token: seen.append((row, token)))
    for row, full in zip(rows, expected, strict=True):
        assert row == full[: next((i + 1 for i, token in enumerate(full) if token in ends), 12)]
    assert seen == [(r, row[i]) for i in range(12) for r, row in enumerate(rows) if i < len(row)]


def test_sampling_follows_its_seed_and_not_the_other_rows(model):
    def sample(prompts, seed):
        return jc.generate(
            model, prompts, 12, temperature=1, top_p=0.9, seed=seed, eos_token_ids=()
        )

    first = sample(PROMPTS, 1)
    assert first == sample(PROMPTS, 1) != sample(PROMPTS, 2)
    assert first[0] == sample([PROMPTS[0], [1, 2], list(range(20))], 1)[0]
    assert len(set(map(tuple, sample([PROMPTS[2]] * 3, 1)))) == 3


def test_a_second_request_compiles_and_loads_nothing(tiny, compilations, monkeypatch):
    model = interop.load_model(tiny[0])
    jc.generate(model, [list(range(20))], 5, temperature=0.5)
    compilations.clear()
    monkeypatch.delattr(File, "read_into")
    jc.generate(model, [list(range(31))], 60, temperature=0.9, seed=4)
    assert compilations == []


def test_all_compilation_comes_before_on_ready(tiny, compilations):
    limits = {"device_memory": "1.5MiB", "host_memory": 0}
    jc.generate(interop.load_model(tiny[0]), PROMPTS, 3, on_ready=compilations.clear, **limits)
    assert compilations == []


def test_new_weights_are_noticed(tiny):
    model = interop.load_model(tiny[0])
    assert jc.generate(model, [[5]], 3) != [[0, 0, 0]]
    model.params["lm_head.weight"] = jnp.zeros((1000, 64))
    assert jc.generate(model, [[5]], 3) == [[0, 0, 0]]


def test_a_model_of_one_s_own_with_inputs():
    def step(params, cache, tokens, positions, *, last_only=False, stride):
        return jax.nn.one_hot((tokens + stride) % 10, 10) * params, cache

    model = jc.Model(jnp.ones(10), step, init_cache=lambda batch, max_length, kind=None: ())
    assert jc.generate(model, [[1]], 4, inputs={"stride": jnp.int32(3)}) == [[4, 7, 0, 3]]


def test_a_cache_that_is_too_small_is_named(model):
    small = dataclasses.replace(model, init_cache=lambda batch, n, kind: model.init_cache(batch, 6))
    with pytest.raises(jc.kv.CacheError, match="6 slots"):
        jc.generate(small, [[5, 6, 7, 8]], 8, eos_token_ids=())


def test_edge_cases(model):
    assert jc.generate(model, [], 4) == []
    assert jc.generate(model, [[1]], 0) == [[]]
    with pytest.raises(ValueError, match="prompt 1 is empty"):
        jc.generate(model, [[1], []])
    for prompts in [1, 2], ["text"], [[1.5]]:
        with pytest.raises(TypeError, match="lists of token ids"):
            jc.generate(model, prompts)
    for token in -1, 1000:
        with pytest.raises(FloatingPointError, match=r"prompt 1 .* vocabulary"):
            jc.generate(model, [[1], [token, 2]])
    with pytest.raises(ValueError, match="may be 16,777,216 long"):
        jc.generate(model, [[1]], 10**12)


def test_without_a_budget_weights_do_not_compete_with_their_own_copies(tiny, expected, monkeypatch):
    model, free = interop.load_model(tiny[0]), [1_500_000]
    monkeypatch.setattr(budgets, "free_device_bytes", lambda device: free[0])
    options = {"max_new_tokens": 12, "host_memory": 0, "eos_token_ids": ()}
    assert jc.generate(model, PROMPTS[:1], **options) == expected[:1]
    free[0] = 300_000  # the weights that were placed have taken the rest
    assert jc.generate(model, PROMPTS[2:], **options) == expected[2:]
    (session,) = model._kept.values()
    assert jc.report(session._placed).device_bytes > 500_000


def test_a_function_is_not_a_model():
    with pytest.raises(TypeError, match=r"takes a jc\.Model, not a function"):
        jc.generate(lambda *args: None, [[1]])
