from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import interop
import jaxcache as jc
from jaxcache import kv
from jaxcache.kv.codecs import Packed
from tests import llamas


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dim", [6, 64, 96])
def test_the_error_is_that_of_rounding(bits, dim):
    codec, x = Packed(jnp.float32, bits), np.random.default_rng(0).standard_normal((5, 99, dim))
    x[1] *= 1e20
    x[2] *= 1e-20
    x[3] += 5
    x[4, :, 0] *= 50
    stored = codec.encode(x.astype(np.float32))
    assert (stored.codes.dtype, stored.codes.shape[-1]) == (np.uint8, dim * bits // 8)
    errors = np.linalg.norm(np.asarray(codec.rotate(codec.decode(stored)), float) - x, axis=-1)
    # A step is the range over the codes, and no value is off by more than half of one.
    steps = np.ptp(np.asarray(codec.rotate(x.astype(np.float32)), float), axis=-1) / (2**bits - 1)
    rounded_least = np.abs(x).max(-1) * np.sqrt(dim) / 128 / (2**bits - 1)
    assert (errors <= np.sqrt(dim) * 0.51 * (steps + rounded_least)).all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [0, 3])
def test_constant_channels_give_no_nan(bits, value):
    x, layer = jnp.full((1, 4, 1, 32), float(value)), kv.Quantized(bits=bits).init(1, 4, 1, 32)
    np.testing.assert_allclose(kv.attend(layer, x, x, x, np.arange(4)[None])[0], x, rtol=2e-2)


def test_a_gradient_that_would_be_zero_is_refused():
    x, layer = jnp.ones((1, 1, 1, 2)), kv.Quantized().init(1, 4, 1, 2)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda v: kv.attend(layer, x, x, v, np.zeros((1, 1), int))[0].sum())(x)


@pytest.mark.hub
def test_smollm2s_perplexity_and_bytes():
    model, tokenizer = interop.load_model(llamas.SMOLLM), interop.load_tokenizer(llamas.SMOLLM)
    pages = [topics[name] for name in ("objects", "execmodel", "naming")]
    ids, params = (
        np.array([tokenizer.encode(page)[:513] for page in pages]),
        jc.onload(model.params),
    )

    @jax.jit
    def perplexity(params, cache):
        logits, _ = model.step(params, cache, ids[:, :-1], np.tile(np.arange(512), (3, 1)))
        return jnp.exp(optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean())

    plain = model.init_cache(3, 512)
    exact = perplexity(params, plain)
    for bits, rise, saving in (8, 1.01, 1.8), (4, 1.05, 3):
        cache = model.init_cache(3, 512, kv.Quantized(bits=bits))
        found = (
            perplexity(params, cache) / exact,
            jc.report(plain).device_bytes / jc.report(cache).device_bytes,
        )
        print(f"{bits} bits: perplexity × {found[0]:.4f}, bytes / {found[1]:.2f}")
        assert found[0] < rise
        assert found[1] >= saving
