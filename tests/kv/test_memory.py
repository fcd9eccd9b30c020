"""What a step holds and moves: by the H100 compiler's plan, and by the planner's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache import kv
from jaxcache.kv.cache import grown
from jaxcache.kv.codecs import Plain
from tests import h100

KINDS = [kv.Full(), kv.Sliding(4096), kv.Growing(), kv.Paged(), kv.Quantized(bits=4)]
KINDS += [kv.Chunked(4096), kv.Quantized(kv.Paged())]


def decoder(kind):
    mask = getattr(jax.eval_shape(lambda: kind.init(1, 8192, 1, 2)), "made_for", kv.masks.causal)

    @jax.jit
    def block(layer, x, step):
        return kv.attend(layer, x, x[:, :, :8], -x[:, :, :8], step, mask)

    def decode(cache, x, positions):
        step, written = kv.step(positions, cache), []
        for layer in cache:
            x, layer = block(layer, x, step)
            written.append(layer)
        return x, tuple(written)

    return decode


def arguments(kind, layers, memory_kind, batch=2, tokens=1):
    layer = jax.eval_shape(lambda: grown(kind.init(batch, 4096, 8, 128), 4096))
    x, ids = (
        h100.spec((batch, tokens, 32, 128), jnp.bfloat16),
        h100.spec((batch, tokens), jnp.int32),
    )
    return h100.specs((layer,) * layers, memory_kind), x, ids


@h100.needs_compiler
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_decoding_updates_the_cache_in_place(kind, monkeypatch):
    monkeypatch.setattr(Plain, "for_storing", Plain)
    args = arguments(kind, 4, "device", batch=16)
    size = jc.report(args[0]).device_bytes
    compiled = h100.compile(jax.jit(decoder(kind), donate_argnums=0), *args)
    assert compiled.device_bytes < size + 0.4 * size / 4  # no room for a copy of one layer's keys


@h100.needs_compiler
@pytest.mark.parametrize(
    "kind",
    [kv.Full(), kv.Paged(), *(pytest.param(x, marks=pytest.mark.slow) for x in KINDS[4:6])],
    ids=str,
)
def test_an_offloaded_cache_takes_three_layers_of_device_memory(kind, monkeypatch):
    monkeypatch.setattr(Plain, "for_storing", Plain)
    args = arguments(kind, 32, "pinned_host", batch=8)
    layer = jc.report(args[0]).host_bytes // 32
    run = jc.stream(decoder(kind), 3 * layer, "1TB", donate_argnums=0)
    compiled = h100.compile(run, *args)
    assert compiled.device_bytes <= 3 * layer
    assert compiled.host_bytes < 32.1 * layer  # it is written in place there too
    assert sum(stage.stored_bytes for stage in run.plan(*args).stages) < layer / 50


@h100.needs_compiler
def test_a_long_prompt_builds_no_matrix_of_scores():
    args = arguments(kv.Full(), 1, "device", batch=1, tokens=4096)
    compiled = h100.compile(jax.jit(decoder(kv.Full()), donate_argnums=0), *args)
    assert compiled.device_bytes < 32 * 4096 * 4096 * 4 / 4


@pytest.mark.usefixtures("small_budgets")
@pytest.mark.parametrize(
    "update",
    [
        lambda x, i: x.at[i, :, 1:3].set(7),
        lambda x, i: x.at[:, i % 4].add(1, mode="drop"),
        lambda x, i: x.at[i * 9, 0].set(-1, mode="clip"),
        lambda x, i: jax.vmap(lambda row, j: row.at[j].set(5))(x, jnp.resize(i, 16)),
        lambda x, i: jax.lax.dynamic_update_slice(x, jnp.ones((2, 3, 4)), (i[0], i[1], i[2])),
    ],
)
def test_any_small_update_of_a_host_array_writes_back_only_itself(update):
    x, index = jnp.arange(16.0 * 32 * 8).reshape(16, 32, 8), np.array([3, -2, 99, 3, 0])
    run, parked = jc.stream(update, donate_argnums=0), jc.offload(x)
    assert sum(stage.stored_bytes for stage in run.plan(parked, index).stages) < x.nbytes / 4
    result = run(parked, index)
    assert result.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(result, update(x, index))
