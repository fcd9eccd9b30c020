import pickle

import jax
import jax.numpy as jnp
import pytest

import jaxcache as jc
from jaxcache.memory.sizes import format_size
from tests.streaming import programs
from tests.streaming.programs import DEPTH, MATRIX_BYTES, WIDTH, batch, layers, unrolled

pytestmark = pytest.mark.usefixtures("small_budgets", "exact_products")

WEIGHT_BYTES = DEPTH * (MATRIX_BYTES + 4 * WIDTH)


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def test_planning_and_abstract_placing_compile_nothing(compilations):
    args = abstract((layers(), batch()))
    compilations.clear()
    run = jc.stream(unrolled, 5 * MATRIX_BYTES, host_memory=2 * MATRIX_BYTES)
    plan = run.plan(*run.place(*args))
    assert compilations == []
    assert 0 < plan.host_bytes <= 2 * MATRIX_BYTES
    assert plan.moved_bytes == plan.host_bytes + plan.disk_bytes
    assert plan.resident_bytes + plan.moved_bytes == WEIGHT_BYTES + batch().nbytes
    assert format_size(plan.disk_bytes) in str(plan)


def test_one_spec_given_many_times_is_many_arrays():
    spec = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)
    assert jc.stream(sum).plan([spec] * 5).resident_bytes == 5 * MATRIX_BYTES
    assert jc.stream(sum).plan([jnp.ones(spec.shape)] * 5).resident_bytes == MATRIX_BYTES


def test_more_budget_moves_fewer_bytes_down_to_none():
    args, moved = abstract((layers(), batch())), []
    for matrices in range(2, DEPTH + 2):
        run = jc.stream(unrolled, matrices * MATRIX_BYTES, host_memory=0)
        plan = run.plan(*run.place(*args))
        assert plan.device_bytes <= matrices * MATRIX_BYTES
        moved.append(plan.moved_bytes)
    assert moved == sorted(moved, reverse=True)
    assert moved[0] > moved[-2] > moved[-1] == 0


def test_place_refuses_less_than_its_minimum_and_takes_that():
    args = layers(), batch()
    with pytest.raises(jc.BudgetError, match=r"needs 1\d\.\d KiB .* budget is 1000 B") as refusal:
        jc.stream(unrolled, 1000).place(*args)
    least = pickle.loads(pickle.dumps(refusal.value)).minimum
    with pytest.raises(jc.BudgetError):
        jc.stream(unrolled, least - 1).place(*args)
    run = jc.stream(unrolled, least)
    assert jnp.allclose(run(*run.place(*args)), unrolled(*args), atol=1e-5)


def test_arguments_that_crowd_the_device_are_sent_to_place():
    with pytest.raises(jc.BudgetError, match="`place`"):
        jc.stream(unrolled, 3 * MATRIX_BYTES)(layers(), batch())


def test_closed_over_arrays_count():
    weights = layers()
    with pytest.raises(jc.BudgetError) as refusal:
        jc.stream(lambda x: unrolled(weights, x), 3 * MATRIX_BYTES)(batch())
    assert refusal.value.minimum > WEIGHT_BYTES


def test_a_lookup_moves_only_its_rows_and_is_first_to_leave():
    def fn(table, weights, ids):
        return unrolled(weights, table[ids])

    run = jc.stream(fn, WEIGHT_BYTES + MATRIX_BYTES)
    table, weights, ids = run.place(programs.table(), layers(), jnp.array([3, 1]))
    assert jc.report(table).device_bytes == jc.report(weights).host_bytes == 0
    assert run.plan(table, weights, ids).moved_bytes == 2 * 4 * WIDTH


def test_unused_weights_are_not_fetched():
    run = jc.stream(lambda weights, x: unrolled(weights[:2], x), "1MiB")
    assert run.plan(jc.offload(layers()), batch()).moved_bytes == 2 * WEIGHT_BYTES // DEPTH


def test_a_loop_fetches_its_weights_once_if_they_fit():
    def fn(weights, x):
        return jax.lax.scan(lambda x, _: (unrolled(weights, x), None), x, length=50)[0]

    args = jc.offload(layers()), batch()
    assert jc.stream(fn, 3 * WEIGHT_BYTES).plan(*args).moved_bytes == WEIGHT_BYTES
    assert jc.stream(fn, WEIGHT_BYTES // 2).plan(*args).moved_bytes == 50 * WEIGHT_BYTES


def test_tied_weights_are_placed_once():
    weights = layers()
    run = jc.stream(unrolled, 4 * MATRIX_BYTES, host_memory=0)
    placed, _ = run.place(weights + weights, batch())
    assert all(a["w"] is b["w"] for a, b in zip(placed[:DEPTH], placed[DEPTH:], strict=True))
    sizes = jc.report(placed)
    assert sizes.device_bytes + sizes.disk_bytes == WEIGHT_BYTES


def test_resident_arguments_stay():
    run = jc.stream(unrolled, 3 * MATRIX_BYTES, resident_argnums=0)
    with pytest.raises(jc.BudgetError) as refusal:
        run.place(layers(), batch())
    assert refusal.value.minimum > WEIGHT_BYTES


def test_with_room_for_everything_the_program_is_jit_s():
    args = layers(), batch()
    streamed = jc.stream(unrolled, "1GiB").trace(*args).jaxpr
    assert str(streamed) == str(jax.jit(unrolled).trace(*args).jaxpr)
