"""JAX's GPU and TPU kernels, interpreted on the CPU, and lowered for their own platforms."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from jaxcache import kv
from jaxcache.kv import kernels
from jaxcache.kv.codecs import Plain
from tests import h100

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:jax")


@pytest.fixture(params=["gpu", "tpu"])
def platform(request, monkeypatch):
    if request.param == "gpu":
        pytest.importorskip("jax.experimental.pallas.ops.gpu.paged_attention")
    monkeypatch.setattr(Plain, "for_storing", Plain)
    monkeypatch.setattr(kernels, "platform", lambda: request.param)
    return request.param


def interpreted(platform, monkeypatch, fn, *args):
    with monkeypatch.context() as patch:
        takes_kernel = lambda *args, cpu, default: default(*args)  # noqa: E731
        patch.setattr(kernels.lax, "platform_dependent", takes_kernel)
        if platform == "tpu":
            with tpu.force_tpu_interpret_mode():
                return jax.block_until_ready(jax.jit(lambda *a: fn(*a))(*args))
        for module, name in ("paged_attention", "paged_attention"), ("attention", "mha"):
            module = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{module}")
            patch.setattr(module, name, functools.partial(getattr(module, name), interpret=True))
        return jax.jit(lambda *a: fn(*a))(*args)


def assert_lowers_to_a_kernel(platform, fn, *args):
    name, call = {"gpu": ("cuda", "triton"), "tpu": ("tpu", "tpu_custom_call")}[platform]
    assert call in jax.jit(fn).trace(*args).lower(lowering_platforms=(name,)).as_text()


def tokens(batch, count, dtype):
    rng = np.random.default_rng(count)
    return [jnp.asarray(rng.standard_normal((batch, count, n, 128)), dtype) for n in (4, 2, 2)]


def decoding(dtype=jnp.float32):
    lengths = np.array([0, 3, 290, 40])
    layer = kv.reserve(kv.Paged(16).init(4, 400, 2, 128), lengths + 1)
    positions = np.where(np.arange(290) < lengths[:, None], np.arange(290), -1)
    _, layer = jax.jit(kv.attend)(layer, *tokens(4, 290, dtype), positions)
    return layer, *tokens(4, 1, dtype), np.array([[0], [3], [290], [-1]])


@pytest.mark.parametrize("soft_cap", [None, 1.0])
def test_paged_decoding(platform, monkeypatch, soft_cap):
    def step(*args):
        return kv.attend(*args, scale=0.2, soft_cap=soft_cap)[0]

    args = decoding()
    out = interpreted(platform, monkeypatch, step, *args)
    np.testing.assert_allclose(out, jax.jit(step)(*args), atol=3e-2)
    assert_lowers_to_a_kernel(platform, step, *args)


@pytest.mark.parametrize("rises", [True, False])
def test_fused_attention_and_its_gradient(platform, monkeypatch, rises):
    positions = np.maximum(np.arange(512) - 7, -1)[None] if rises else np.r_[0, 511:0:-1][None]

    def outputs(*args):
        out, back = jax.vjp(lambda *a: kv.attend(None, *a, positions)[0], *args)
        return out, *back(jnp.cos(args[0]))

    def by_jax(*args):
        seen = kv.masks.visible(kv.masks.causal, positions, positions)[:, None]
        real = (positions >= 0)[..., None, None]
        out, back = jax.vjp(lambda *a: jax.nn.dot_product_attention(*a, mask=seen) * real, *args)
        return out, *back(jnp.cos(args[0]))

    args = tokens(1, 512, jnp.bfloat16)
    wanted = by_jax(*(x.astype(jnp.float32) for x in args))
    for got, want in zip(interpreted(platform, monkeypatch, outputs, *args), wanted, strict=True):
        assert np.abs(got.astype(jnp.float32) - want).max() < 0.02 * np.abs(want).max()
    assert_lowers_to_a_kernel(platform, outputs, *args)


@h100.needs_compiler
@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
def test_the_gpu_kernels_compile_for_an_h100(platform):
    def loss(q, k, v, positions):
        return kv.attend(None, q, k, v, positions)[0].sum()

    ids = h100.spec((1, 512), jnp.int32)
    calls = [
        (jax.jit(kv.attend, donate_argnums=0), h100.specs(decoding())),
        (jax.jit(jax.grad(loss, (0, 1, 2))), (*h100.specs(tokens(1, 512, jnp.bfloat16)), ids)),
    ]
    for run, args in calls:
        assert "gpu.triton" in h100.compile(run, *args).hlo
