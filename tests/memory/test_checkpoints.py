import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxcache as jc
from jaxcache.memory import transfers
from tests.streaming.training import MATRIX_BYTES, batch, problem, tiers, values
from tests.values import each_tier

pytestmark = pytest.mark.usefixtures("small_budgets")


def same(a, b):
    return all(map(np.array_equal, values(a), values(b))) and tiers(a) == tiers(b)


@pytest.mark.parametrize("host_memory", ["1GB", 4 * MATRIX_BYTES, 0])
def test_training_continues_bit_for_bit(host_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "_WAVE_BYTES", 3 * MATRIX_BYTES)
    step, state, x = problem("dropout")
    run = jc.stream(step, 20 * MATRIX_BYTES, host_memory, donate_argnums=0, resident_argnums=1)
    like, _ = run.place(jax.eval_shape(lambda: state), x)
    state, _ = run(*run.place(state, x))
    jc.save(tmp_path / "step", state)
    restored = jc.restore(tmp_path / "step", like)
    assert same(restored, state)
    assert same(run(restored, batch(1))[0], run(state, batch(1))[0])


@each_tier
def test_orbax_itself_reads_what_is_saved_and_writes_what_is_restored(tier, tmp_path):
    state = {"w": jnp.arange(6, dtype="bfloat16"), "key": jax.random.key(3), "step": jnp.int32(4)}
    parked = jc.offload(state, tier)
    jc.save(tmp_path / "ours", parked)
    with ocp.StandardCheckpointer() as orbax:
        assert same(orbax.restore(tmp_path / "ours", state), state)
        orbax.save(tmp_path / "theirs", jc.offload(state))
        orbax.wait_until_finished()
        assert same(orbax.restore(tmp_path / "theirs", jc.offload(state)), jc.offload(state))
    assert same(jc.restore(tmp_path / "theirs", parked), parked)


@each_tier
def test_shardings_and_tied_variables_come_back(tier, tmp_path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("x",)), jax.P("x"))
    model = nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2)])
    model[1].kernel = model[0].kernel = nnx.Param(jax.device_put(model[0].kernel[...], sharding))
    parked = jc.offload(model, tier)
    jc.save(tmp_path / "model", parked)
    restored = jc.restore(tmp_path / "model", parked)
    assert same(restored, parked)
    assert restored[0].kernel is restored[1].kernel
    assert jc.onload(restored)[0].kernel[...].sharding == sharding


def test_a_variable_that_two_modules_share_is_still_shared(tmp_path):
    first, second = (nnx.Embed(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))
    second.embedding = first.embedding
    jc.save(tmp_path / "both", (first, {"second": second, "step": 3}))
    a, rest = jc.restore(tmp_path / "both", (first, {"second": second, "step": 0}))
    assert a.embedding is rest["second"].embedding is not first.embedding
    assert same(a, first)
    assert rest["step"] == 3


def test_a_checkpoint_is_replaced_only_when_asked_and_must_fit_its_like(tmp_path):
    jc.save(tmp_path / "a", {"w": jnp.ones(2)})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jc.save(tmp_path / "a", {"w": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"'w' was saved as \(2,\), not \(3,\)"):
        jc.restore(tmp_path / "a", {"w": jnp.ones(3)})
    jc.save(tmp_path / "a", {"w": jnp.ones(3)}, overwrite=True)
    assert jc.restore(tmp_path / "a", {"w": jnp.zeros(3)})["w"].tolist() == [1, 1, 1]
