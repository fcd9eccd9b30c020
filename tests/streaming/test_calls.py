"""The ways in which `stream` must behave as `jax.jit` and `nnx.jit` do."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcache as jc
from tests.streaming.programs import MATRIX_BYTES, batch, layers, unrolled

each_tier = pytest.mark.parametrize("tier", ["host", "disk"])
pytestmark = pytest.mark.usefixtures("small_budgets", "exact_products")


def tier_of(x):
    sizes = jc.report(x)
    return "device" if sizes.device_bytes else "host" if sizes.host_bytes else "disk"


@each_tier
def test_static_and_keyword_arguments(tier):
    def fn(weights, depth, x, *, scale=1.0):
        return unrolled(weights[:depth], x) * scale

    run = jc.stream(fn, 4 * MATRIX_BYTES, static_argnames="depth")
    parked = jc.offload(layers(), to=tier)
    chex.assert_trees_all_close(run(parked, 2, batch()), fn(layers(), 2, batch()), atol=1e-5)
    args, kwargs = run.place(parked, depth=3, x=np.asarray(batch()), scale=2.0)
    expected = fn(layers(), 3, batch(), scale=2.0)
    chex.assert_trees_all_close(run(*args, **kwargs), expected, atol=1e-5)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"argument \[0\]\['mode'\] is a str"):
        jc.stream(lambda options: 0)({"mode": "fast"})
    with pytest.raises(ValueError, match="static argument 0 is not hashable"):
        jc.stream(lambda options: 0, static_argnums=0)([])
    with pytest.raises(ValueError, match="no argument named 'depht'"):
        jc.stream(lambda depth: 0, static_argnames="depht")
    with pytest.raises(ValueError, match="is not a size"):
        jc.stream(unrolled, "lots")


def test_traces_once_per_shape_whatever_the_tier():
    traces = []
    run = jc.stream(lambda ws, x: traces.append(x.shape) or unrolled(ws, x), "1MiB")
    for weights in layers(), jc.offload(layers()), jc.offload(layers(), to="disk"):
        run(weights, batch())
        run(weights, batch()[:1])
    assert traces == [batch().shape, batch()[:1].shape]


@each_tier
def test_a_change_of_settings_traces_again(tier):
    run, parked = jc.stream(lambda x: x * 2), jc.offload(np.array([1 + 1e-12]), to=tier)
    assert run(parked).dtype == jnp.float32
    with jax.enable_x64():
        assert run(parked).tolist() == [2 + 2e-12]


@each_tier
def test_donated_state_lands_in_its_tier(tier):
    def step(state, x):
        return x + state["a"], {name: value + x for name, value in state.items()}

    run = jc.stream(step, "1MiB", donate_argnums=0)
    state = {"a": jc.offload(jnp.zeros(8), to=tier), "b": jnp.ones(8), "c": jc.offload(jnp.ones(8))}
    for _ in range(3):
        old = state
        out, state = run(state, jnp.full(8, 2.0))
        assert old["b"].is_deleted()
    assert [tier_of(x) for x in (out, *state.values())] == ["device", tier, "device", "host"]
    assert [x[0] for x in jc.onload((out, *state.values()))] == [6, 6, 7, 7]


@each_tier
def test_a_donated_leaf_that_is_returned_unchanged_stays_put(tier):
    run = jc.stream(lambda s: {"w": s["w"], "n": s["n"] + s["w"].sum()}, donate_argnums=0)
    state = run(run({"w": jc.offload(jnp.ones(8), to=tier), "n": jnp.zeros(())}))
    assert (tier_of(state["w"]), state["n"], jc.onload(state["w"]).sum()) == (tier, 16, 8)


def test_a_donated_host_argument_that_nothing_replaces():
    run = jc.stream(lambda pair: pair[0] + pair[1], donate_argnums=0)
    assert run(jc.offload([jnp.ones(8), jnp.ones(8)])).tolist() == [2] * 8


@each_tier
def test_out_shardings(tier):
    host = batch().sharding.with_memory_kind("pinned_host")
    run = jc.stream(
        lambda ws, x: {"y": unrolled(ws, x), "x": x + 1}, out_shardings={"y": host, "x": None}
    )
    out = run(jc.offload(layers(), to=tier), batch())
    assert (tier_of(out["y"]), tier_of(out["x"])) == ("host", "device")
    chex.assert_trees_all_close(jc.onload(out["y"]), unrolled(layers(), batch()), atol=1e-5)


@each_tier
def test_under_other_transformations(tier):
    run, parked = jc.stream(unrolled, 4 * MATRIX_BYTES), jc.offload(layers(), to=tier)
    for transform in jax.jit, jax.vmap, jax.grad:
        actual = transform(lambda x: run(parked, x).sum())(batch())
        expected = transform(lambda x: unrolled(layers(), x).sum())(batch())
        chex.assert_trees_all_close(actual, expected, atol=1e-4)


def test_the_lowered_program_takes_the_function_s_arguments():
    run, parked = jc.stream(unrolled, 4 * MATRIX_BYTES), jc.offload(layers())
    chex.assert_trees_all_equal(
        run.lower(parked, batch()).compile()(parked, batch()), run(parked, batch())
    )
    with pytest.raises(ValueError, match="stage by stage"):
        run.lower(jc.offload(layers(), to="disk"), batch())


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(64, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        self.first.kernel[...] *= 0.5
        return self.second(self.dropout(self.norm(self.first(x))))


@each_tier
def test_nnx_changes_are_written_back_in_their_tier(tier):
    reference, model = Network(), jc.offload(Network(), to=tier)
    run = jc.stream(lambda model, x: model(x), "1MiB")
    for _ in range(2):
        expected = nnx.jit(lambda model, x: model(x))(reference, batch())
        chex.assert_trees_all_close(run(model, batch()), expected, atol=1e-4)
    assert model.first.kernel is model.second.kernel
    assert jc.report(model).device_bytes == 0
    chex.assert_trees_all_close(
        jc.onload(model).norm.mean[...], reference.norm.mean[...], atol=1e-5
    )


def test_a_change_that_cannot_be_written_back_is_refused():
    def add_attribute(model):
        model.extra = nnx.Param(jnp.ones(1))

    with pytest.raises(ValueError, match="adds or replaces attributes"):
        jc.stream(add_attribute)(Network())


@each_tier
def test_an_nnx_training_step(tier):
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizer.update(model, grads)
        return loss

    def start():
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    reference, state = start(), jc.offload(start(), to=tier)
    run = jc.stream(step, donate_argnums=(0, 1))
    expected = [nnx.jit(step)(*reference, batch()) for _ in range(3)]
    chex.assert_trees_all_close([run(*state, batch()) for _ in range(3)], expected, rtol=1e-4)


def test_a_donated_module_keeps_its_unchanged_variables():
    model, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), jnp.ones((64, 64))
    run = jc.stream(lambda model, x: model(x), donate_argnums=0)
    chex.assert_trees_all_equal(run(model, x), run(model, x))


def test_a_returned_module_keeps_its_ties():
    for model in jc.stream(lambda: Network())(), jc.stream(lambda model: model)(Network()):
        assert model.first.kernel is model.second.kernel


def test_as_a_method():
    class Scaled(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.full(2, 3.0))

        @jc.stream
        def __call__(self, x):
            return x * self.scale[...]

    assert jc.offload(Scaled(), to="disk")(2.0).tolist() == [6, 6]


@each_tier
def test_refs_are_refused(tier):
    def accumulate(weights, x):
        total = jax.new_ref(x)
        for p in weights:
            total[...] += total[...] @ p["w"]
        return total[...]

    with pytest.raises(TypeError, match=r"jax\.Ref cannot be used across stages"):
        jc.stream(accumulate, 4 * MATRIX_BYTES)(jc.offload(layers(), to=tier), batch())
    with pytest.raises(TypeError, match="is a Ref, not an array"):
        jc.stream(lambda ref: ref[...])(jax.new_ref(batch()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"donate_argnums": 5}, "positions of the function's 2 arguments"),
        ({"donate_argnums": 0, "static_argnames": "weights"}, "both static and donated"),
    ],
)
def test_impossible_roles_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jc.stream(lambda weights, x: x, **options)


def test_a_packed_argument_is_named():
    with pytest.raises(TypeError, match=r"use jc\.offload, not jc\.pack"):
        jc.stream(sum)(jc.pack([jnp.ones(2)]))
