import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcache as jc
from tests.streaming import training
from tests.streaming.training import MATRIX_BYTES, OPTIMIZERS, WIDTH, values
from tests.values import each_tier

pytestmark = pytest.mark.usefixtures("small_budgets")


def assert_equal(got, want, tier):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    sizes = jc.report(got)
    assert getattr(sizes, f"{tier}_bytes") == sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(want)
    )
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    assert all(map(np.array_equal, values(got), values(want)))


@each_tier
@pytest.mark.parametrize("source", ["device", "host", "disk"])
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "multi_steps"])
def test_state_from_arguments_in_any_tier(tier, source, optimizer):
    def make_state(params):
        return params, OPTIMIZERS[optimizer].init(params), jax.random.key(0), 1.5

    params = training.stack()
    given = params if source == "device" else jc.offload(params, source)
    budget = jc.report(given).device_bytes + 3 * MATRIX_BYTES
    state = jc.init(make_state, given, to=tier, device_memory=budget)
    assert_equal(state, jax.jit(make_state)(params), tier)


@each_tier
@pytest.mark.parametrize("stacked", [False, True])
def test_random_parameters_are_never_whole_on_the_device(tier, stacked):
    def make(key):
        keys, matrix = jax.random.split(key, 16), lambda key: jax.random.normal(key, (WIDTH, WIDTH))
        return jax.vmap(matrix)(keys) if stacked else [matrix(key) for key in keys]

    key = jax.random.key(2)
    assert_equal(
        jc.init(make, key, to=tier, device_memory=5 * MATRIX_BYTES), jax.jit(make)(key), tier
    )
    with pytest.raises(jc.BudgetError):
        jc.init(make, key, to=tier, device_memory=MATRIX_BYTES // 2)


@each_tier
def test_moments_are_sharded_as_their_parameters(tier):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    shardings = {
        "a": jax.NamedSharding(mesh, jax.P("x")),
        "b": jax.NamedSharding(mesh, jax.P(None, "x")),
    }
    params = jax.device_put({name: jnp.ones((8, 8)) for name in "ab"}, shardings)
    (adam, _) = jc.onload(jc.init(optax.adam(1).init, jc.offload(params), to=tier))
    assert jax.tree.map(lambda x: x.sharding, [adam.mu, adam.nu]) == [shardings] * 2


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_every_generator_draws_the_same_numbers(impl):
    def make(key):
        return jax.vmap(lambda key: jax.random.normal(key, (WIDTH, WIDTH)))(
            jax.random.split(key, 16)
        )

    key = jax.random.key(0, impl=impl)
    state = jc.init(
        lambda key: [make(key), jnp.ones((64, WIDTH, WIDTH))], key, device_memory=50 * MATRIX_BYTES
    )
    np.testing.assert_array_equal(state[0], jax.jit(make)(key))


@each_tier
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_function_s_own_shardings_hold_under_a_mesh(tier, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    shard = jax.lax.with_sharding_constraint if mesh.auto_axes else jax.reshard

    def make():
        specs = [jax.P("x"), jax.P(None, "x")] * 4
        return [
            shard(jnp.full((WIDTH, WIDTH), i, "f4"), s) for i, s in enumerate(specs)
        ], jnp.int32(0)

    with jax.set_mesh(mesh):
        state, expected = (
            jc.onload(jc.init(make, to=tier, device_memory=3 * MATRIX_BYTES)),
            jax.jit(make)(),
        )
    assert all(map(np.array_equal, values(state), values(expected)))
    for got, want in zip(*map(jax.tree.leaves, (state, expected)), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)
