import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcache.generation.session import CPU_OPTIONS
from jaxcache.kv import products
from jaxcache.kv.products import project


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("rows", [1, 2, 64, 65])
@pytest.mark.parametrize("shape", [(1, 4), (4, 2), (3, 5), (48, 200), (200, 48)])
def test_every_form_is_the_product(dtype, rows, shape):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(s).astype(dtype) for s in ((1, rows, shape[1]), shape))
    out = jax.jit(project)(x.astype(np.float32), weight)
    assert out.dtype == jnp.float32
    np.testing.assert_allclose(out, x.astype(float) @ weight.astype(float).T, atol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a workaround for CPU")
def test_a_row_is_not_made_again_for_each_output(monkeypatch):
    def is_fused():
        fn = jax.jit(lambda x, weight: project(jnp.abs(x), weight), compiler_options=CPU_OPTIONS)
        text = fn.lower(jnp.ones((1, 64)), jnp.ones((96, 64), jnp.bfloat16)).compile().as_text()
        return any(" abs(" in part and "f32[96,64]" in part for part in text.split("\n\n"))

    assert not is_fused()
    # `_made_once` can be a barrier when the oldest jax passes with one.
    if jax.__version_info__ < (0, 11):
        monkeypatch.setattr(products, "_made_once", jax.lax.optimization_barrier)
        jax.clear_caches()
        assert is_fused()
        jax.clear_caches()
