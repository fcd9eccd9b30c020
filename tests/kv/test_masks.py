"""Against transformers' `masking_utils`."""

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils as theirs

from jaxcache import kv
from jaxcache.kv import masks

REAL = np.arange(12) >= np.array([[0], [5]])
COLUMNS = np.tile(np.arange(12), (2, 1))
PACKED = np.array([[0, 1, 2, 0, 1, 2, 3, 4, 0, 0, 1, 2], [*range(7), *range(5)]])
SEQUENCES = theirs.find_packed_sequence_indices(torch.tensor(PACKED))


def their_dense(function, **options):
    sizes = {"batch_size": 2, "q_length": 12, "kv_length": 12}
    mask = theirs.sdpa_mask(**sizes | options, mask_function=function, allow_is_causal_skip=False)
    return mask[:, 0].numpy()


def before(lengths):
    return lambda batch, head, query, key: key < torch.tensor(lengths)[batch]


CASES = {
    "causal": (masks.causal, theirs.causal_mask_function),
    "bidirectional": (masks.bidirectional, theirs.bidirectional_mask_function),
    "sliding": (masks.sliding(4), theirs.sliding_window_causal_mask_function(4)),
    "chunked": (
        masks.chunked(5),
        theirs.chunked_causal_mask_function(5, torch.zeros(2, dtype=int)),
    ),
    "prefix": (masks.prefix(3), theirs.or_masks(theirs.causal_mask_function, before([3, 3]))),
    "prefixes": (
        masks.prefix([3, 7]),
        theirs.or_masks(theirs.causal_mask_function, before([3, 7])),
    ),
    "packed and sliding": (
        masks.packed(PACKED) & masks.sliding(3),
        theirs.and_masks(
            theirs.sliding_window_causal_mask_function(3),
            theirs.packed_sequence_mask_function(SEQUENCES),
        ),
    ),
    "padding": (
        masks.causal & masks.padding(REAL),
        theirs.and_masks(
            theirs.causal_mask_function, theirs.padding_mask_function(torch.tensor(REAL))
        ),
    ),
    "sinks": (
        (lambda query, key: key < 1) | masks.sliding(2),
        theirs.or_masks(theirs.sliding_window_causal_mask_function(2), before([1, 1])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_mask_and_attention_under_it(name, exact_products):
    mask, function = CASES[name]
    want = their_dense(function)
    np.testing.assert_array_equal(masks.dense(mask, COLUMNS, 12), want)
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 12, 2, 4), np.float32)
    expected = (
        jax.nn.dot_product_attention(q, k, v, mask=want[:, None]) * want.any(2)[..., None, None]
    )
    calls = [(None, PACKED if "packed" in name else COLUMNS)]
    calls += [(kv.Full().init(2, 600, 2, 4, np.float32), COLUMNS)] * ("packed" not in name)
    for layer, positions in calls:
        np.testing.assert_allclose(
            jax.jit(kv.attend)(layer, q, k, v, positions, mask)[0], expected, atol=1e-5
        )


def test_chunks_count_from_each_rows_first_real_token():
    function = theirs.chunked_causal_mask_function(3, torch.tensor([0, 5]))
    want = their_dense(function, attention_mask=torch.tensor(REAL))
    positions = masks.positions_of(REAL)
    np.testing.assert_array_equal(masks.visible(masks.chunked(3), positions, positions), want)


@pytest.mark.parametrize(("past", "tokens"), [(9, 1), (9, 3), (4, 6)])
def test_sizes(past, tokens):
    positions = np.tile(np.arange(past, past + tokens), (2, 1))
    layers = {
        None: transformers.cache_utils.StaticLayer(32),
        4: transformers.cache_utils.DynamicSlidingWindowLayer(4),
    }
    for window, layer in layers.items():
        layer.update(*torch.zeros(2, 2, 1, past, 2))
        length, offset = kv.mask_sizes(positions, 32, window)
        assert (length, *set(offset.tolist())) == tuple(layer.get_mask_sizes(tokens))
    sizes = {"q_length": tokens, "q_offset": past, "kv_length": length, "kv_offset": int(offset[0])}
    want = their_dense(CASES["sliding"][1], **sizes)
    np.testing.assert_array_equal(masks.dense(masks.sliding(4), positions, length, offset), want)


def test_packed_sequences_take_no_cache():
    x = np.ones((2, 12, 1, 2), np.float32)
    with pytest.raises(ValueError, match="take no cache"):
        kv.attend(kv.Full().init(2, 12, 1, 2), x, x, x, PACKED, masks.packed(PACKED))
