import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import linen, nnx
from torch import nn

import interop
import jaxcache as jc
from tests.twins import (
    Parts,
    TorchParts,
    abstract_variables,
    assert_close,
    assert_same_state,
    rngs,
)


def linear(inputs, outputs, **options):
    return nnx.Linear(inputs, outputs, **options, **rngs())


@pytest.fixture
def saved(tmp_path):
    original = nn.Linear(4, 8)
    torch.save(original.state_dict(), tmp_path / "model.pt")
    return original, tmp_path / "model.pt"


def test_one_error_lists_every_fault_and_the_model_is_unchanged():
    original = TorchParts(encoder=nn.Linear(2, 3), head=nn.Linear(3, 5), bn=nn.BatchNorm1d(3))
    state = {key: x for key, x in original.state_dict().items() if key != "bn.running_var"}
    model = Parts(encodr=linear(2, 3), head=linear(3, 4), bn=nnx.BatchNorm(3, **rngs()))
    before = jax.tree.leaves(model)
    with pytest.raises(ValueError, match="do not fit") as raised:
        interop.load_into(model, state | {"\x1b[2J": torch.ones(1)}, {"^typo": "x"})
    lines = [
        "3 missing from the checkpoint:",
        "  'encodr.weight', for 'encodr.kernel' (2, 3); nearest: 'encoder.weight'",
        "  'bn.running_var', for 'bn.var' (3,)",
        "3 unused by the model:",
        "  'encoder.bias' (3,); nearest: 'encodr.bias'",
        r"  '\x1b[2J' (1,)",
        "2 misshapen:",
        "  'head.weight' is (5, 3), and 'head.kernel' takes (4, 3)",
        "These rules matched no key: '^typo'.",
    ]
    assert [line for line in lines if line not in str(raised.value)] == []
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))


def test_the_result_is_a_new_model_that_trains(saved):
    model = Parts(fc=linear(4, 8), drop=nnx.Dropout(0.5, **rngs()), table=jnp.arange(3))
    before = np.array(model.fc.kernel)
    loaded = interop.load_into(model, saved[1], {"^": "fc."})
    assert nnx.graphdef(loaded) == nnx.graphdef(model)

    @nnx.jit(donate_argnums=0)
    def step(m):
        m.fc.kernel[...] += m.drop(jnp.ones((4, 8)))

    step(loaded)
    np.testing.assert_array_equal(model.fc.kernel, before)
    assert (model.drop.rngs.count[...], loaded.drop.rngs.count[...]) == (0, 1)
    assert loaded.table.tolist() == model.table.tolist() == [0, 1, 2]


def test_an_abstract_model_gets_random_streams(saved):
    def make():
        return Parts(fc=linear(4, 8), **{name: nnx.Dropout(0.5, **rngs()) for name in "ab"})

    def masks(**seed):
        model = interop.load_into(nnx.eval_shape(make), saved[1], {"^": "fc."}, **seed)
        return model.a(jnp.ones(64)).tolist(), model.b(jnp.ones(64)).tolist()

    assert masks() == masks() != masks(seed=1)
    assert masks()[0] != masks()[1]


def test_a_new_head_is_kept_and_dropped_keys_return_from_the_source():
    original = TorchParts(body=nn.Linear(2, 3), fc=nn.Linear(3, 9))
    model, rename = Parts(body=linear(2, 3), head=linear(3, 2)), {r"^fc\.": None}
    loaded = interop.load_into(model, original, rename, keep=["head"])
    np.testing.assert_array_equal(loaded.head.kernel, model.head.kernel)
    with pytest.raises(ValueError, match=r"'head\.weight'"):
        interop.state_dict(loaded, rename, like=original)
    for like in original, None:
        state = interop.state_dict(loaded, rename | {"^head": None}, like=like, keep=["head"])
        assert_close(state["head.weight"], np.asarray(model.head.kernel).T)
        assert ("fc.bias" in state) == (like is not None)
    del loaded.head
    assert_same_state(interop.state_dict(loaded, rename, like=original), original)
    with pytest.raises(ValueError, match="has no value to keep"):
        interop.load_into(nnx.eval_shape(lambda: model), original, rename, keep="head.*")


def test_arrays_take_the_models_dtype_and_a_lossy_cast_raises(saved):
    model = interop.load_into(linear(4, 8, param_dtype=jnp.bfloat16), saved[1])
    want = saved[0].weight.detach().bfloat16().float().numpy().T
    np.testing.assert_array_equal(model.kernel[...].astype(jnp.float32), want)
    assert interop.state_dict(model)["weight"].dtype == model.kernel.dtype == jnp.bfloat16
    state = saved[0].state_dict()
    with pytest.raises(OverflowError, match="'weight' holds"):
        interop.load_into(
            linear(4, 8, param_dtype=jnp.float16), state | {"weight": state["weight"] * 1e9}
        )
    with pytest.raises(ValueError, match="'weight' is int8: quantized"):
        interop.load_into(linear(4, 8), state | {"weight": state["weight"].char()})


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_arrays_land_in_their_tier(saved, tier):
    original, x = saved[0], torch.randn(2, 4)
    told = interop.load_into(nnx.eval_shape(lambda: linear(4, 8)), saved[1], to=tier)
    for model in told, interop.load_into(told, saved[1]):
        assert getattr(jc.report(model), f"{tier}_bytes") == 160
        assert_close(jc.stream(lambda m, x: m(x))(model, x.numpy()), original(x))
        assert_same_state(interop.state_dict(model), original)


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_arrays_land_in_their_sharding(saved, tier):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    zeros, wanted = nnx.initializers.zeros, jax.NamedSharding(mesh, jax.P(None, "x"))
    layer = linen.Dense(8, kernel_init=linen.with_partitioning(zeros, (None, "x")))
    with jax.set_mesh(mesh):
        empty = nnx.eval_shape(lambda: linear(4, 8, kernel_metadata={"out_sharding": (None, "x")}))
        model = interop.load_into(empty, saved[1], to=tier)
        variables = interop.load_into(abstract_variables(layer, jnp.ones(4)), saved[1], to=tier)
    again = interop.load_into(model, saved[1])
    kernels = [x.kernel.get_raw_value() for x in (model, again)]
    for kernel in jc.onload([*kernels, variables["params"]["kernel"].value]):
        assert kernel.sharding == wanted
        assert_close(kernel, saved[0].weight.T)
    with pytest.raises(ValueError, match=r"load it under jax\.set_mesh"):
        interop.load_into(empty, saved[1])


def test_containers_keep_their_type(saved):
    frozen = flax.core.freeze(abstract_variables(linen.Dense(8), jnp.ones(4)))
    for empty in frozen, frozen["params"], nnx.state(linear(4, 8)):
        filled = interop.load_into(empty, {"model": saved[0].state_dict(), "epoch": 3})
        assert jax.tree.structure(filled) == jax.tree.structure(empty)
        assert_same_state(interop.state_dict(filled), saved[0])
    for wrong in linen.Dense(8), nnx.Linear, "text":
        with pytest.raises(TypeError, match="holds no"):
            interop.load_into(wrong, saved[1])


def embed():
    return nnx.Embed(5, 3, **rngs())


@pytest.fixture(params=["module", "pt", "safetensors"])
def tied(request, tmp_path):
    original = TorchParts(a=nn.Embedding(5, 3), b=nn.Embedding(5, 3))
    original.b.weight = original.a.weight
    torch.save(original.state_dict(), tmp_path / "pt")
    safetensors.torch.save_model(original, tmp_path / "safetensors")
    return original, original if request.param == "module" else tmp_path / request.param


def test_tied_tensors_become_one_variable(tied):
    shared = embed()
    for empty in Parts(a=embed(), b=embed()), Parts(a=shared, b=shared), Parts(b=embed()):
        model = interop.load_into(empty, tied[1])
        assert_close(model.b.embedding, tied[0].a.weight)
        assert len(jax.tree.leaves(nnx.state(model))) == 1
        model.b.embedding[...] += 1
        state = interop.state_dict(model, like=tied[1])
        assert state["a.weight"] is state["b.weight"]
        assert_close(state["a.weight"], tied[0].a.weight + 1)


def test_one_variable_takes_two_keys_only_if_they_are_equal():
    shared, table = embed(), torch.randn(5, 3)
    model = Parts(a=shared, b=shared)
    for state in {"b.weight": table}, {"a.weight": table, "b.weight": table.clone()}:
        loaded = interop.load_into(model, state)
        assert loaded.a is loaded.b
        assert_close(loaded.a.embedding, table)
    with pytest.raises(ValueError, match="differ, and both fill"):
        interop.load_into(model, {"a.weight": table, "b.weight": table + 1})


def test_a_head_that_transformers_left_out_is_tied_only_if_the_config_says(tmp_path):
    def load():
        empty = Parts(model=Parts(embed_tokens=embed()), lm_head=embed())
        return interop.load_into(empty, tmp_path)

    interop.write_checkpoint(tmp_path, {"model.embed_tokens.weight": torch.randn(5, 3)})
    transformers.LlamaConfig(tie_word_embeddings=True).save_pretrained(tmp_path)
    model = load()
    assert model.lm_head.embedding is model.model.embed_tokens.embedding
    transformers.LlamaConfig(tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"1 missing .*\n  'lm_head\.weight'"):
        load()


def test_changing_the_source_does_not_change_the_model(saved):
    model = interop.load_into(linear(4, 8), saved[0])
    state, want = interop.state_dict(model), saved[0].bias.detach().clone()
    saved[0].bias.data += 1
    state["bias"] += 1
    assert_close(model.bias, want)
