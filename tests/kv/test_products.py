import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
