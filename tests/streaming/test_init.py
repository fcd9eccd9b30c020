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
