"""`generate` with each kind of cache, with beams, and with requests that take turns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import interop
import jaxcache as jc
from jaxcache import kv
from jaxcache.generation.pool import Pool
from tests import llamas

pytestmark = pytest.mark.usefixtures("small_budgets")

RNG = np.random.default_rng(0)
START = RNG.integers(0, 1000, 70).tolist()
PROMPTS = [START[: n * 9] + RNG.integers(0, 1000, n % 4 * 30 + 1).tolist() for n in range(19)]
PROMPTS += [START, START, START[:64]]
LIMITS = [*RNG.integers(1, 20, len(PROMPTS) - 1).tolist(), 0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    theirs = llamas.save_tiny(folder := tmp_path_factory.mktemp("small"), num_hidden_layers=2)
    return interop.load_model(folder), theirs


@pytest.fixture(scope="module")
def expected(small):
    return [llamas.greedy(small[1], p, 20)[:n] for p, n in zip(PROMPTS, LIMITS, strict=True)]


@pytest.fixture
def pools(monkeypatch):
    """Each pool that is made, with the most pages that it had in use, and the tokens it shared."""
    made = []

    class Watched(Pool):
        def __init__(self, pages, *args, **options):
            super().__init__(pages, *args, **options)
            self.size, self.peak, self.shared, self.refusals = pages, 0, 0, 0
            made.append(self)

        def admit(self, *args):
            found = super().admit(*args)
            self.peak = max(self.peak, len(self.holders))
            self.shared, self.refusals = (
                self.shared + (found or (0, 0))[1],
                self.refusals + (not found),
            )
            return found

    monkeypatch.setattr("jaxcache.generation.continuous.Pool", Watched)
    return made


@pytest.mark.parametrize(
    "options",
    [
        {"cache": kv.Growing(8)},
        {"cache": kv.Paged(16)},
        {"cache": kv.Paged(4), "max_batch": 3},
        {"cache": kv.Paged(16), "device_memory": "1.2MiB", "host_memory": 0},
    ],
    ids=str,
)
def test_every_request_gets_transformers_tokens(small, expected, options):
    assert jc.generate(small[0], PROMPTS, LIMITS, eos_token_ids=(), **options) == expected


def test_requests_wait_for_pages_and_share_their_beginnings(small, expected, pools):
    kind, seen = kv.Paged(8, pages=26), []
    options = {"eos_token_ids": (), "on_token": lambda *pair: seen.append(pair)}
    assert jc.generate(small[0], PROMPTS, LIMITS, cache=kind, **options) == expected
    assert [[token for row, token in seen if row == i] for i in range(len(PROMPTS))] == expected
    assert pools[0].refusals
    assert not pools[0].holders
    jc.generate(small[0], [[*START, i] for i in range(8)], 2, cache=kind)
    assert (pools[1].peak, pools[1].shared) == (8 + 8, 7 * 64)
    with pytest.raises(kv.CacheError, match="prompt 1 may need 27 pages, and the pool has 26"):
        jc.generate(small[0], [[1], START * 3], 2, cache=kind)


def test_the_pool_takes_its_share_of_what_is_left(small, pools):
    prompts, page_bytes = [[i, *range(400)] for i in range(64)], 2 * 2 * 16 * 2 * 16 * 4
    for ratio in 0.8, 0.4:
        with pytest.raises(StopIteration):
            jc.generate(
                small[0],
                prompts,
                cache=kv.Paged(),
                device_memory="16MiB",
                free_memory_ratio=ratio,
                on_ready=iter(()).__next__,
            )
    sizes = [pool.size * page_bytes for pool in pools]
    assert 0.4 * 2**24 < sizes[0] < 0.8 * 2**24
    assert sizes[0] == pytest.approx(2 * sizes[1], rel=0.2)


def test_a_draw_does_not_depend_on_how_requests_are_served(small):
    options = {"temperature": 1, "seed": 3, "max_new_tokens": LIMITS[:6]}
    together = jc.generate(small[0], PROMPTS[:6], **options)
    assert jc.generate(small[0], PROMPTS[:6], cache=kv.Paged(), max_batch=2, **options) == together


def test_state_and_rings_beside_pages_follow_their_request():
    def init_cache(batch, max_length, kind=None):
        sizes = batch, max_length, 1, 8, jnp.float32
        return (
            (kind or kv.Full()).init(*sizes),
            kv.Sliding(3).init(*sizes),
            kv.Recurrent().init(batch, (8,)),
        )

    def step(table, cache, tokens, positions, *, last_only, shift):
        x = table[(tokens + shift[:, None]) % 1000]
        x, state = kv.recur(cache[2], lambda s, x: (s / 2 + x,) * 2, 0 * x[:, 0], x, positions)
        x, written = x[:, :, None], []
        for layer, mask in zip(cache, (kv.masks.causal, kv.masks.sliding(3)), strict=False):
            y, layer = kv.attend(layer, x, jnp.roll(x, 1, -1), x, positions, mask)
            x, written = x + y, [*written, layer]
        return jnp.sin(x[:, -1]) @ table.T, (*written, state)

    model = jc.Model(jax.random.normal(jax.random.key(0), (1000, 8)), step, init_cache)
    options = {"max_new_tokens": LIMITS, "inputs": {"shift": jnp.arange(len(PROMPTS))}}
    together = jc.generate(model, PROMPTS, **options)
    assert jc.generate(model, PROMPTS, cache=kv.Paged(), max_batch=4, **options) == together


@pytest.mark.parametrize("kind", [None, kv.Paged(4), kv.Growing(8)], ids=str)
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0])
def test_beams_find_what_transformers_finds(small, kind, length_penalty):
    prompts, ends = PROMPTS[:3], list(range(0, 1000, 25))
    options = {"max_new_tokens": 14, "num_beams": 3, "length_penalty": length_penalty}
    config = transformers.GenerationConfig(**options, eos_token_id=ends, pad_token_id=0)
    want = [
        small[1].generate(ids, config, attention_mask=ids >= 0)[0, ids.shape[1] :].tolist()
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    ]
    assert jc.generate(small[0], prompts, cache=kind, eos_token_ids=ends, **options) == want


def test_a_quantized_cache_gives_the_same_tokens_in_pages(small):
    kinds = kv.Quantized(bits=4), kv.Quantized(kv.Paged(), 4)
    rows = [jc.generate(small[0], PROMPTS[:4], 6, cache=kind) for kind in kinds]
    assert rows[0] == rows[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams must be"),
        ({"num_beams": 2, "temperature": 1}, "no temperature"),
        ({"free_memory_ratio": 1.5}, "free_memory_ratio must be"),
        ({"max_new_tokens": [1, 2]}, "2 counts for 1 prompts"),
        ({"cache": kv.Sliding(4)}, "sees further than the 4 keys"),
        ({"cache": "paged"}, "not a kind of cache"),
    ],
)
def test_faulty_options_are_named(small, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.generate(small[0], [[1]], **options)
