"""A streamed function gives what `jax.jit` gives, wherever its weights lie."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from tests.streaming import programs
from tests.streaming.programs import MATRIX_BYTES, PROGRAMS, batch

each_program = pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
each_tier = pytest.mark.parametrize("tier", ["host", "disk"])

pytestmark = pytest.mark.usefixtures("small_budgets", "exact_products")


def assert_same(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


def minimum(fn, *args, **options):
    with pytest.raises(jc.BudgetError) as refusal:
        jc.stream(fn, device_memory=0, **options).plan(*args)
    return refusal.value.minimum


@each_program
@each_tier
@pytest.mark.parametrize("matrices", [1.5, 4.5, 64])
def test_matches_jit(fn, tier, matrices):
    weights, x = PROGRAMS[fn](), batch()
    parked = jc.offload(weights, to=tier)
    run = jc.stream(fn, device_memory=matrices * MATRIX_BYTES)
    assert run.plan(parked, x).device_bytes <= matrices * MATRIX_BYTES
    for inputs in x, x * -2:
        result = run(parked, inputs)
        assert_same(result, jax.jit(fn)(weights, inputs))
        assert jc.report(result).host_bytes == jc.report(result).disk_bytes == 0


@each_program
def test_the_minimum_is_the_least_budget_that_runs(fn):
    weights, x = PROGRAMS[fn](), batch()
    parked = jc.offload(weights, to="disk")
    least = minimum(fn, parked, x)
    with pytest.raises(jc.BudgetError):
        jc.stream(fn, device_memory=least - 1)(parked, x)
    assert_same(jc.stream(fn, device_memory=least)(parked, x), jax.jit(fn)(weights, x))


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_in_random_tiers(seed):
    rng = np.random.default_rng(seed)
    chosen = [list(PROGRAMS)[i] for i in rng.choice(len(PROGRAMS), 3)]
    weights, x = [PROGRAMS[fn]() for fn in chosen], batch()

    def composed(weights, x):
        results = []
        for fn, own in zip(chosen, weights, strict=True):
            results.append(fn(own, x))
            x = jnp.tanh(x + 0.01 * sum(jnp.mean(y) for y in jax.tree.leaves(results[-1])))
        return results

    tiers = ["device", "host", "disk"][: 2 + seed % 2]

    def scatter(array):
        tier = str(rng.choice(tiers))
        return array if tier == "device" else jc.offload(array, to=tier)

    args = jax.tree.map(scatter, (weights, x))
    budget = minimum(composed, *args) + int(rng.integers(4 * MATRIX_BYTES))
    run = jc.stream(composed, device_memory=budget)
    assert run.plan(*args).device_bytes <= budget
    assert_same(run(*args), jax.jit(composed)(weights, x))


@each_program
def test_placed_arguments_match_jit(fn):
    weights, x = PROGRAMS[fn](), batch()
    run = jc.stream(fn, device_memory=5 * MATRIX_BYTES, host_memory=2 * MATRIX_BYTES)
    placed = run.place(weights, x)
    assert jc.report(placed).host_bytes <= 2 * MATRIX_BYTES
    assert_same(run(*placed), jax.jit(fn)(weights, x))


@each_tier
def test_results_outlive_later_calls(tier):
    weights = programs.stacked()
    run = jc.stream(lambda w, i: (w["w"][i], w["b"]), device_memory=4 * MATRIX_BYTES)
    parked, other = (jc.offload(w, to=tier) for w in (weights, jax.tree.map(jnp.negative, weights)))
    first = run(parked, 3)
    for i in range(3):
        jax.block_until_ready(run(other, i))
    assert_same(first, (weights["w"][3], weights["b"]))


@each_tier
def test_every_kind_of_leaf(tier):
    def fn(key, weak, flags, empty, small, wide):
        return (
            jax.random.normal(key[1], (3,)),
            weak * jnp.ones(2, jnp.bfloat16),
            ~flags,
            empty + 1,
            small + 1,
            wide + 1,
        )

    keys = jax.random.split(jax.random.key(0))
    args = (
        keys,
        jnp.asarray(2.0),
        jnp.array([True, False]),
        jnp.zeros((0, 3)),
        jnp.arange(3, dtype=jnp.int8),
        np.arange(4.0),
    )
    assert_same(jc.stream(fn, "1MiB")(*jc.offload(args, to=tier)), jax.jit(fn)(*args))


@each_tier
def test_sharded_weights_keep_their_sharding(tier):
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    columns = jax.NamedSharding(mesh, jax.P(None, "x"))
    weights = [jax.device_put(p["w"], columns) for p in programs.layers()]

    def fn(weights, x):
        return [x := jnp.tanh(x @ w) for w in weights][-1], weights[0] * 2

    expected = jax.jit(fn)(weights, batch())
    result = jc.stream(fn, 6 * MATRIX_BYTES)(jc.offload(weights, to=tier), batch())
    assert_same(result, expected)
    assert result[1].sharding.is_equivalent_to(columns, 2)


@each_tier
def test_effects_run_once_and_in_order(tier):
    seen = []
    ordered = tier == "disk"  # jit itself fails on an ordered effect beside a host array

    def fn(weights, x):
        for i, p in enumerate(weights):
            x = programs.dense(p, x)
            jax.debug.callback(lambda i, _: seen.append(int(i)), i, x, ordered=ordered)

    jc.stream(fn, 4 * MATRIX_BYTES)(jc.offload(programs.layers(), to=tier), batch())
    jax.effects_barrier()
    assert seen == list(range(programs.DEPTH))


@each_tier
@pytest.mark.parametrize("spec", [("x",), (None, None, "x")])
def test_rows_of_a_sharded_array(tier, spec):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P(*spec))
    stack = jax.device_put(programs.normal(0, 8, 64, 64), sharding)

    def fn(stack, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0], stack[jnp.array([5, 1, 1])]

    result = jc.stream(fn, 8 * MATRIX_BYTES)(jc.offload(stack, to=tier), batch())
    assert_same(result, jax.jit(fn)(stack, batch()))


def test_weights_are_placed_for_the_devices_of_a_sharded_batch():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[-2:], ("x",)), jax.P("x"))
    args = programs.layers(), jax.device_put(batch(), rows)
    run = jc.stream(programs.unrolled, 5 * MATRIX_BYTES)
    assert_same(run(*run.place(*args)), jax.jit(programs.unrolled)(*args))


@each_tier
@pytest.mark.parametrize("index", [np.uint32(4_000_000_000), np.int8(-100), np.uint8(200)])
def test_an_index_of_any_type_is_clamped(tier, index):
    def fn(table, i):
        return jax.lax.dynamic_index_in_dim(table, i, allow_negative_indices=False)

    table = programs.table()
    assert_same(jc.stream(fn)(jc.offload(table, to=tier), index), jax.jit(fn)(table, index))
