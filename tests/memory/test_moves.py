from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache.memory import tiers

each_tier = pytest.mark.parametrize("tier", ["host", "disk"])


def random_bits(dtype, shape):
    rng = np.random.default_rng(0)
    if dtype in (jnp.bool_, jnp.int4):
        return rng.integers(-8, 8, shape).astype(dtype)
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 256, count, np.uint8).view(dtype).reshape(shape)  # NaN payloads too


@each_tier
@pytest.mark.parametrize("shape", [(), (0, 3), (40, 50)])
@pytest.mark.parametrize(
    "dtype", [jnp.bool_, jnp.int4, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float32, jnp.complex64]
)
def test_the_same_bits_come_back(tier, shape, dtype):
    values = random_bits(dtype, shape)
    parked = jc.offload(jax.device_put(values), to=tier)
    assert getattr(jc.report(parked), f"{tier}_bytes") == values.nbytes
    back = jc.onload(parked)
    assert (back.shape, back.dtype, back.sharding.memory_kind) == (shape, dtype, "device")
    assert np.asarray(back).tobytes() == values.tobytes()


@each_tier
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_and_weak_types_come_back(tier, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 2)
    back, weak = jc.onload(jc.offload((keys, jnp.asarray(2.0)), to=tier))
    assert back.dtype == keys.dtype
    np.testing.assert_array_equal(jax.random.key_data(back), jax.random.key_data(keys))
    assert weak.weak_type


@each_tier
def test_numpy_arrays_are_snapshots_and_come_back_exact(tier):
    source = np.array([[2**40, 1], [2, 3]]).T
    parked = jc.offload(source, to=tier)
    source += 1
    assert (parked.shape, parked.dtype, parked.tier) == ((2, 2), np.int64, tier)
    back = jc.onload(parked)
    assert type(back) is np.ndarray
    assert back.tolist() == [[2**40, 2], [1, 3]]
    with pytest.raises(OverflowError, match="do not fit in int32"):
        jc.onload(parked, to=jax.devices()[0])


@each_tier
def test_sharding_comes_back_unless_overridden(tier):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    parked = jc.offload([jax.device_put(jnp.arange(8.0), sharding)], to=tier)
    assert jc.onload(parked)[0].sharding == sharding
    (moved,) = jc.onload(parked, to=jax.devices()[-1])
    assert moved.devices() == {jax.devices()[-1]}
    assert moved.sharding.memory_kind == "device"
    assert moved.tolist() == list(range(8))


@each_tier
def test_a_snapshot_survives_donation_of_its_source(tier):
    x = jnp.arange(1000.0)
    parked = jc.offload(x, to=tier)
    jax.jit(jnp.negative, donate_argnums=0)(x).block_until_ready()
    assert x.is_deleted()
    np.testing.assert_array_equal(jc.onload(parked), np.arange(1000.0))


def test_a_weak_type_survives_every_tier():
    value = [jnp.asarray(2.0), jnp.full(1 << 20, 2.0)]
    for tier in "disk", "host", "disk", "host":
        value = jc.offload(value, tier)
        assert jc.report(value).device_bytes == 0
    assert [(x.weak_type, x.max()) for x in jc.onload(value)] == [(True, 2)] * 2


def test_a_large_array_and_its_snapshot_can_each_be_donated():
    parked = jc.offload(jnp.ones(1 << 20))
    kept, spent = jc.onload(parked), jc.onload(parked)
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(spent)[0] == 2
    assert jc.onload(parked)[0] == 1
    assert jc.onload(jc.stream(lambda x: x + 2, donate_argnums=0)(parked))[0] == 3
    assert kept[0] == 1


def test_between_host_and_disk():
    parked = jc.offload(jc.offload(jc.offload(jnp.arange(4.0)), to="disk"), to="host")
    assert parked.sharding.memory_kind == "pinned_host"
    assert jc.onload(parked).tolist() == [0, 1, 2, 3]


def test_under_jit():
    parked = jax.jit(lambda x: jc.offload({"y": x * 2}))(jnp.ones(3))
    assert jc.report(parked).host_bytes == 12
    assert jax.jit(lambda p: jc.onload(p)["y"] + 1)(parked).tolist() == [3, 3, 3]
    with pytest.raises(TypeError, match="under jit, offload to 'host'"):
        jax.jit(lambda x: jc.offload(x, to="disk"))(jnp.ones(3))


def test_a_cast_that_overflows_raises():
    parked = jc.offload(jnp.array([1.5, jnp.inf, 1e6]), to="disk")
    assert jc.onload(parked.rows(0, 2).astype(jnp.float16)).tolist() == [1.5, np.inf]
    with pytest.raises(OverflowError, match="do not fit in float16"):
        jc.onload(parked.astype(jnp.float16))


@pytest.mark.parametrize("park", [jc.offload, jc.pack])
def test_a_backend_with_no_host_memory_is_refused(park, monkeypatch):
    monkeypatch.setattr(tiers, "a_device", lambda _: SimpleNamespace(addressable_memories=list))
    tiers.in_tier.cache_clear()
    with pytest.raises(RuntimeError, match="no pinned_host memory"):
        park([jnp.ones(2), jnp.zeros(2)])


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="'host' or 'disk'"):
        jc.offload(jnp.ones(1), to="cpu")
    with pytest.raises(TypeError, match="not a place to onload to"):
        jc.onload(jnp.ones(1), to="cuda")
    with pytest.raises(TypeError, match=r"value\[0\] is a ShapeDtypeStruct"):
        jc.offload([jax.ShapeDtypeStruct((1,), float)])


def test_a_snapshot_of_a_host_array_is_its_own():
    parked = jc.offload(jnp.arange(4.0))
    again = jc.offload(parked)
    parked.delete()
    assert again.sharding.memory_kind == "pinned_host"
    assert jc.onload(again).tolist() == [0, 1, 2, 3]


def test_an_array_that_a_compiled_function_put_on_the_host():
    parked = jax.jit(lambda x: jax.device_put(x + 1, jax.memory.Space.Host))(jnp.arange(3))
    for value in parked, jc.offload(parked), jc.pack(parked):
        back = jc.onload(value)
        assert (back.tolist(), jc.report(back).device_bytes) == ([1, 2, 3], 12)
    if jax.__version_info__ >= (0, 12, 1) and jax.default_backend() == "cpu":
        with pytest.raises(jax.errors.JaxRuntimeError):  # `put_on` can go when this does not raise
            jax.device_put(parked, back.sharding)
