"""What JAX's paged kernels do not see to themselves, shown with the GPU's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcache import kv
from jaxcache.kv import kernels
from jaxcache.kv.codecs import Plain


@pytest.fixture
def decode(monkeypatch):
    """One token after `length` others, all of whose values are `value`, in a pool of NaN."""
    gpu = pytest.importorskip("jax.experimental.pallas.ops.gpu.paged_attention")
    interpreted = functools.partial(gpu.paged_attention, interpret=True)
    monkeypatch.setattr(gpu, "paged_attention", interpreted)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
    monkeypatch.setattr(Plain, "for_storing", Plain)
    monkeypatch.setattr(kernels, "platform", lambda: "gpu")

    def step(dtype, length, value):
        layer, x = kv.Paged(16).init(1, 128, 1, 16, dtype), jnp.zeros((1, 1, 1, 16))
        slots = jnp.arange(128).reshape(1, 8, 16, 1)
        layer = layer.with_entries(lambda pool: jnp.where(slots < length, pool + value, jnp.nan))
        layer = layer.replace(table=jnp.arange(8)[None], lengths=jnp.array([length]))
        return kv.attend(layer, x, x, x + value, jnp.array([[length]]))[0]

    return jax.jit(step, static_argnums=(0, 1, 2))


def test_nan_in_empty_slots_is_never_seen(decode):
    np.testing.assert_allclose(decode(jnp.bfloat16, 19, 3.0), 3.0, rtol=1e-2)


def test_a_sum_of_fp16_values_does_not_overflow(decode):
    np.testing.assert_allclose(decode(jnp.float16, 127, 2000.0), 2000.0, rtol=1e-2)
