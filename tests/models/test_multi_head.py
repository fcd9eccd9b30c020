import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcache as jc
from jaxcache import kv

pytestmark = pytest.mark.usefixtures("exact_products")

X = np.random.default_rng(0).standard_normal((2, 12, 16), np.float32)
call = nnx.jit(lambda layer, x, **options: layer(x, decode=True, **options))


def pair(**options):
    kinds = jc.MultiHeadAttention, nnx.MultiHeadAttention
    return [
        kind(4, 16, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0), **options) for kind in kinds
    ]


@pytest.mark.parametrize("kind", [None, kv.Paged(4), kv.Sliding(5), kv.Growing(12)], ids=str)
def test_chunks_equal_flax_on_the_whole(kind):
    ours, flax = pair(normalize_qk=True)
    np.testing.assert_array_equal(ours(X), flax(X))
    mask = kv.masks.sliding(5) if isinstance(kind, kv.Sliding) else kv.masks.causal
    want = flax(X, mask=kv.masks.dense(mask, np.arange(12)[None], 12)[:, None])
    ours.init_cache(X.shape, kind=kind)
    got = [call(ours, part) for part in np.split(X, [7, 8], axis=1)]
    np.testing.assert_allclose(np.concatenate(got, 1), want, atol=1e-5)


def test_a_mask_as_flax_takes_it():
    ours, flax = pair()
    mask = (np.arange(12) != np.array([[1], [2]]))[:, None, None]
    for layer in ours, flax:
        layer.init_cache(X.shape)
    want = np.concatenate([call(flax, X[:, [i]], mask=mask) for i in range(5)], 1)
    np.testing.assert_allclose(call(ours, X[:, :5], mask=mask), want, atol=1e-5)


def test_a_full_cache_is_an_error_and_it_can_be_cropped():
    ours, _ = pair()
    with pytest.raises(ValueError, match="init_cache first"):
        ours(X, decode=True)
    ours.init_cache((12, 16))
    whole = ours(X[0], decode=True)
    with pytest.raises(kv.CacheError, match="12 slots"):
        ours(X[0, :1], decode=True)
    ours.cache.set_value(kv.crop(ours.cache.get_value(), 10))
    np.testing.assert_allclose(ours(X[0, 10:], decode=True), whole[10:], atol=1e-5)
    assert jnp.isnan(call(ours, X[0, :1])).all()


@pytest.mark.parametrize("kind", [kv.Paged(4), kv.Growing(2)], ids=str)
def test_a_cache_has_its_whole_length_under_jit_and_after_a_reset(kind):
    ours, _ = pair()
    ours.init_cache(X.shape, kind=kind)
    first = call(ours, X)
    ours.cache.set_value(kv.reset(ours.cache.get_value()))
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(call(ours, X), first)
    with pytest.raises(TypeError, match="no argument 'maks'"):
        ours(X, decode=True, maks=None)
