"""Training steps under a budget, against the same steps under `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcache as jc
from tests.streaming import training
from tests.streaming.training import (
    DEPTH,
    MATRIX_BYTES,
    MODELS,
    OPTIMIZERS,
    WIDTH,
    assert_close,
    batch,
    problem,
    tiers,
    values,
)

pytestmark = pytest.mark.usefixtures("small_budgets", "exact_products")

STEPS = 20


def squeezed(step, *args, host_memory="1GB", share=3, **options):
    """`step` with a third of the memory that it would like, or the least that it can take."""
    whole = jc.stream(step, "1GB", **options).plan(*args).device_bytes
    with pytest.raises(jc.BudgetError) as refusal:
        jc.stream(step, 0, host_memory, **options).place(*args)
    assert refusal.value.minimum < whole / 2
    return jc.stream(step, max(whole // share, refusal.value.minimum), host_memory, **options)


def check_steps(step, state, run, tolerance=1e-5, batch=batch):
    expected, resident = jax.tree.map(jnp.copy, state), jax.jit(step)
    state, _ = run.place(state, batch(0))
    before = tiers(state)
    assert any(sizes.device_bytes == 0 for sizes in before)
    for number in range(STEPS):
        expected, expected_loss = resident(expected, batch(number))
        state, loss = run(state, batch(number))
        assert_close(loss, expected_loss, tolerance)
    assert tiers(state) == before
    assert_close(state, expected, tolerance)


def streamed(step, state, x, **options):
    return squeezed(step, state, x, donate_argnums=0, resident_argnums=1, **options)


@pytest.mark.parametrize("model", [name for name in MODELS if "bf16" not in name])
def test_each_style_of_model(model):
    step, state, x = problem(model)
    check_steps(step, state, streamed(step, state, x))


@pytest.mark.parametrize("model", ["bf16", "scanned_bf16"])
def test_mixed_precision(model):
    # Adam would turn the last bit of a tiny gradient into a whole step.
    step, state, x = problem(model, "momentum")
    check_steps(step, state, streamed(step, state, x), tolerance=2**-6)


@pytest.mark.parametrize("model", ["unrolled", "scanned"])
@pytest.mark.parametrize("optimizer", sorted(set(OPTIMIZERS) - {"adamw", "momentum"}))
def test_each_optimizer(model, optimizer):
    step, state, x = problem(model, optimizer)
    check_steps(step, state, streamed(step, state, x))


@pytest.mark.parametrize(
    ("model", "optimizer"), [("tied", "adamw"), ("dropout", "clipped"), ("scanned", "adafactor")]
)
@pytest.mark.parametrize("host_memory", [0, 8 * MATRIX_BYTES])
def test_state_on_disk(model, optimizer, host_memory, compilations):
    step, state, x = problem(model, optimizer)
    run = streamed(step, state, x, host_memory=host_memory)
    state, _ = run.place(state, x)
    assert run.plan(state, x).disk_bytes > 0
    state, _ = run(state, x)
    compilations.clear()
    run(state, x)
    assert not any("streamed" in name for name in compilations)
    check_steps(step, problem(model, optimizer)[1], run)


def test_a_step_that_is_not_finite_changes_nothing():
    step, state, x = problem("scanned", "if_finite")
    run, before = streamed(step, state, x), values(state[0])
    state, _ = run(run.place(state, x)[0], x.at[0, 0].set(jnp.nan))
    assert all(map(np.array_equal, values(state[0]), before))
    assert np.asarray(state[1].notfinite_count) == 1


def test_lora_on_frozen_weights():
    frozen, tx = training.stack(), optax.adamw(1e-3)
    adapters = [training.normal(i, DEPTH, *s) / 9 for i, s in enumerate([(WIDTH, 2), (2, WIDTH)])]

    def step(state, frozen, x):
        def model(adapters, x, key):
            return training.scanned({**frozen, "w": frozen["w"] + jnp.matmul(*adapters)}, x, key)

        return training.train_step(model, tx)(state, x)

    expected = state = adapters, tx.init(adapters), jax.random.key(0)
    run = squeezed(step, state, frozen, batch(0), resident_argnums=(0, 2), share=6)
    _, placed, _ = run.place(state, frozen, batch(0))
    assert jc.report(placed).host_bytes > 0
    for number in range(STEPS):
        expected, _ = jax.jit(step)(expected, frozen, batch(number))
        state, _ = run(state, placed, batch(number))
    assert_close(state, expected)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(4 * WIDTH, WIDTH, rngs=rngs)
        self.layers = nnx.List(nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(DEPTH))
        self.layers[4].kernel = self.layers[1].kernel
        self.norm, self.dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        x = self.norm(self.table(jnp.argmax(x, -1)))
        for layer in self.layers:
            x = x + self.dropout(jnp.tanh(layer(x)))
        return self.table.attend(x)


def nnx_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def make_optimizer(model):
    # One first gradient cancels to about the default eps, where its rounding decides the step.
    return nnx.Optimizer(model, optax.adamw(1e-3, eps=1e-6), wrt=nnx.Param)


@pytest.mark.parametrize(("to", "donated"), [("host", ()), ("host", (0, 1)), ("disk", ())])
def test_nnx_updates_in_place(to, donated):
    expected = Net(nnx.Rngs(0))
    expected_optimizer, resident = make_optimizer(expected), nnx.jit(nnx_step, graph=True)
    model = jc.init(lambda: Net(nnx.Rngs(0)), to=to)
    optimizer = jc.init(make_optimizer, model, to=to)
    run = squeezed(
        nnx_step,
        expected,
        expected_optimizer,
        batch(0),
        donate_argnums=donated,
        resident_argnums=2,
        host_memory=None if to == "host" else 0,
    )
    for number in range(STEPS):
        loss = run(model, optimizer, batch(number))
        assert_close(loss, resident(expected, expected_optimizer, batch(number)))
    assert jc.report((model, optimizer)).device_bytes == 0
    assert model.layers[4].kernel is model.layers[1].kernel
    assert_close(nnx.state((model, optimizer)), nnx.state((expected, expected_optimizer)))


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("rows", [1024, 997])
def test_a_leaf_larger_than_the_budget_is_updated_in_slices(tier, rows):
    tx = OPTIMIZERS["clipped"]

    def update(state, grads):
        updates, moments = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    params, grads = training.normal(0, rows, WIDTH), training.normal(1, rows, WIDTH)
    expected = jax.jit(update)(jax.jit(update)((params, tx.init(params)), grads), grads)
    run = jc.stream(update, params.nbytes // 2, donate_argnums=0)
    state, grads = jc.offload(((params, tx.init(params)), grads), tier)
    assert run.plan(state, grads).device_bytes <= params.nbytes // 2
    state = run(run(state, grads), grads)
    assert jc.report(state).device_bytes == 0
    assert_close(state, expected)


def test_many_small_updates_do_not_pile_up_behind_a_large_one():
    tx, params = OPTIMIZERS["clipped"], [jnp.ones(1 << 14), *jnp.ones((200, 256))]

    def update(state, grads):
        updates, moments = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    state = jc.offload((params, tx.init(params)))
    run = jc.stream(update, jc.report(state).host_bytes // 8, donate_argnums=0)
    assert run.plan(state, jc.offload(params)).device_bytes <= jc.report(state).host_bytes // 8


def test_a_callback_in_a_branch_that_is_not_taken_is_not_called():
    def model(params, x, key):
        def risky():
            return x * jax.pure_callback(lambda: 1 / 0, jax.ShapeDtypeStruct((), jnp.float32))

        return training.unrolled(params, jax.lax.cond(x.max() < 99, lambda: x, risky), key)

    _, state, x = problem()
    step = training.train_step(model, OPTIMIZERS["adamw"])
    expected, run = jax.jit(step)(state, x), streamed(step, state, x)
    assert_close(run(*run.place(state, x)), expected)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_leaf_that_is_also_returned_as_it_was_is_not_overwritten(tier):
    def update(state):
        return [w * 2 for w in state], state[0]

    state = [training.normal(i, rows * WIDTH, WIDTH) for i, rows in enumerate((1, 8))]
    expected = jax.jit(update)(state)
    placed = [state[0] if tier == "device" else jc.offload(state[0]), *jc.offload(state[1:])]
    run = jc.stream(update, 5 * MATRIX_BYTES, donate_argnums=0)
    assert run.plan(placed).schedule.is_strict
    assert_close(run(placed), expected)


def test_forgetting_to_donate_is_named():
    step, state, x = problem()
    with pytest.raises(jc.BudgetError, match="donate the old"):
        jc.stream(step, 12 * MATRIX_BYTES).place(state, x)


def test_two_moments_that_are_one_buffer_can_be_donated():
    step, (params, (adam, *rest), key), x = problem("scanned")
    state = params, (adam._replace(nu=adam.mu), *rest), key
    check_steps(step, state, streamed(step, state, x))


def test_accumulating_gradients_in_a_scan():
    def model(params, x, key):
        parts = x.reshape(4, -1, WIDTH)
        return jax.lax.scan(lambda c, x: (c, training.scanned(params, x, key)), 0, parts)[1]

    _, state, x = problem("scanned")
    step = training.train_step(model, OPTIMIZERS["adamw"])
    check_steps(step, state, streamed(step, state, x))


def test_a_long_recurrence_runs_as_shorter_ones():
    def gradient(w, xs):
        def cell(h, x):
            return (h := jnp.tanh(h @ w + x)), h.sum()

        return jax.value_and_grad(lambda xs: jax.lax.scan(cell, xs[0], xs)[1].sum())(xs)[1].sum(0)

    w, xs = training.normal(0, WIDTH, WIDTH) / 16, training.normal(1, 1001, 4, WIDTH)
    run = squeezed(gradient, w, xs, share=6)
    assert_close(run(*run.place(w, xs)), jax.jit(gradient)(w, xs))


SHARDINGS = {
    "data": (jax.P(), jax.P("d")),
    "fsdp": (jax.P("d"), jax.P("d")),
    "tensor": (jax.P(None, "d"), jax.P()),
}


@pytest.mark.parametrize("host_memory", ["1GB", 0])
@pytest.mark.parametrize("model", [pytest.param("unrolled", marks=pytest.mark.slow), "scanned"])
@pytest.mark.parametrize("style", SHARDINGS)
def test_sharded_state_keeps_its_sharding_and_counts_by_shard(style, model, host_memory):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    weights, rows = SHARDINGS[style]

    def put(x, spec):
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    def shard(x):
        is_matrix = x.shape[-2:] == (WIDTH, WIDTH)
        return put(x, jax.P(*[None] * (x.ndim - 2), *weights) if is_matrix else jax.P())

    step, state, x = problem(model)
    alone = jc.stream(step, "1GB", donate_argnums=0).plan(state, x).device_bytes
    state = jax.tree.map(shard, state)
    shardings = [leaf.sharding for leaf in jax.tree.leaves(state)]
    assert jc.stream(step, "1GB", donate_argnums=0).plan(state, put(x, rows)).device_bytes < alone
    run = streamed(step, state, put(x, rows), host_memory=host_memory, share=8)
    check_steps(step, state, run, batch=lambda number: put(batch(number), rows))
    state = jax.tree.map(shard, problem(model)[1])
    after, _ = run(*run.place(state, put(x, rows)))
    assert [leaf.sharding for leaf in jax.tree.leaves(jc.onload(after))] == shardings
