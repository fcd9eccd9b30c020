import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache import kv
from jaxcache.transforms import deploy
from tests.transforms import plain_models as models

STYLES = {
    "plain": (lambda: models.unrolled(None, None), "FF"),
    "mixed windows": (lambda: models.unrolled(5, None), "RF"),
    "scanned": (models.scanned, "RFR"),
    "nnx": (models.with_nnx, "F"),
    "linen": (models.with_linen, "FSFS"),
    "equinox": (models.with_equinox, "F"),
    "hybrid": (models.state_space_hybrid, "SSFSS"),
    "latent": (lambda: models.latent(False), "F"),
    "summed latent": (lambda: models.latent(True), "F"),
}
PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [9, 8, 7, 6, 5, 4, 3]]


@pytest.mark.parametrize("style", STYLES)
def test_cached_logits_and_greedy_tokens_are_the_originals(style):
    make, layers = STYLES[style]
    apply, params = make()
    model, original = deploy(apply, params, check=False), functools.partial(apply, params)
    cache = models.assert_cached(model, original)
    assert "".join(type(layer).__name__[0] for layer in cache) == layers
    if "latent" in style:
        assert cache[0].sizes == (1, 4, 12)
    assert jc.generate(model, PROMPTS, 9) == [models.greedy(original, x, 9) for x in PROMPTS]


def test_only_the_decoder_and_the_encoder_are_captured():
    module, images = models.vision_language(), np.random.default_rng(0).normal(size=(2, 2, 6))
    model = deploy(module, inputs={"image": images[:1]})
    original = functools.partial(module.host, module.params, module.graphs)
    models.assert_cached(model, original, image=images)
    wanted = [models.greedy(original, PROMPTS[i], 6, image=images[i : i + 1]) for i in (0, 1)]
    assert jc.generate(model, PROMPTS, 6, inputs={"image": images}) == wanted
    with pytest.raises(TypeError, match="deployed with inputs"):
        jc.generate(model, PROMPTS, 1)


@pytest.fixture(scope="module")
def mixed():
    apply, params = models.unrolled(5, None)
    return deploy(apply, params, check=False), apply, params


@pytest.mark.parametrize(("kind", "atol"), [(kv.Growing(), 2e-4), (kv.Quantized(), 0.5)])
def test_other_kinds_of_cache(mixed, kind, atol):
    model, apply, params = mixed
    models.assert_cached(model, functools.partial(apply, params), kind=kind, atol=atol)


def test_pages_under_a_budget_from_disk(small_budgets):
    apply, params = models.unrolled(5, None)
    prompts = [[1, 2, 3], list(range(20))]
    model = deploy(apply, jc.offload(params, "disk"))
    assert jc.report(model.params).disk_bytes == jc.report(params).device_bytes
    found = jc.generate(model, prompts, 4, cache=kv.Paged(4), device_memory="300kB", host_memory=0)
    assert found == [models.greedy(functools.partial(apply, params), x, 4) for x in prompts]


def test_the_training_forward_has_the_originals_gradients(mixed):
    model, apply, params = mixed
    ids = np.arange(6)[None]
    wanted = jax.jit(jax.grad(lambda w: apply(w, ids, ids).var()))(params)["layers"][1]
    found = jax.jit(jax.grad(lambda w: model.step(w, None, ids, ids)[0].var()))(model.params)
    fused = jnp.concatenate([wanted[name] for name in "qkv"], axis=1)
    np.testing.assert_allclose(found["layers.1.q+layers.1.k+layers.1.v"], fused, atol=1e-5)


def test_sixteen_bits():
    apply, params = models.unrolled(None)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    cache = models.assert_cached(deploy(apply, params), functools.partial(apply, params), atol=0.25)
    assert cache[0].codec.dtype == jnp.bfloat16


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("tier", ["device", "disk"])
def test_projections_are_sharded_over_a_mesh(tier):
    apply, params = models.unrolled(None)
    placed = params if tier == "device" else jc.offload(params, tier)
    model = deploy(apply, placed, mesh=jax.make_mesh((2,), ("model",)), check=False)
    specs = {name: x.sharding.spec for name, x in jc.onload(model.params).items()}
    assert specs["layers.0.q"] == specs["layers.0.up"] == jax.P(None, "model")
    assert specs["layers.0.o"] == specs["layers.0.down"] == jax.P("model")
    wanted = models.greedy(functools.partial(apply, params), PROMPTS[0], 5)
    assert jc.generate(model, PROMPTS[:1], 5) == [wanted]


@pytest.mark.parametrize("widths", [(2, 9), (4, 9), (8, 9)])
def test_a_fused_weight_may_have_any_width(widths):
    def apply(w, tokens, positions):
        x = w["table"][tokens]
        return (x @ w["a"]).sum(-1, keepdims=True) * (x @ w["b"]) @ w["head"]

    params = models.random(0, table=(48, 32), a=(32, widths[0]), b=(32, widths[1]), head=(9, 48))
    model = deploy(apply, params, check=False)
    assert "a+b" in model.params
    models.assert_cached(model, functools.partial(apply, params), length=4)
