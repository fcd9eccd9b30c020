import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import interop
from tests.twins import Parts, TorchParts, abstract_variables, rngs, shaken


@pytest.fixture
def original():
    layers = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout()
    return shaken(nn.Sequential(*layers, nn.Conv2d(3, 2, 1), nn.Tanh())).train()


def twin(original, padding="VALID", epsilon=1e-5, activation=nnx.relu, end=nnx.tanh):
    first = nnx.Conv(3, 3, (3, 3), padding=padding, **rngs())
    middle = nnx.BatchNorm(3, epsilon=epsilon, **rngs()), activation, nnx.Dropout(0.5, **rngs())
    return interop.load_into(
        nnx.Sequential(first, *middle, nnx.Conv(3, 2, (1, 1), **rngs()), end), original
    )


@pytest.mark.parametrize("width", [5, 3])
@pytest.mark.parametrize(
    ("mistake", "first", "words"),
    [
        ({}, None, "All 4 outputs that were compared agree"),
        ({"padding": "SAME"}, "0", "in shape"),
        ({"epsilon": 0.1}, "1", "Its epsilon is 1e-05 in torch and 0.1 in Flax"),
        ({"activation": nnx.gelu}, "4", "So does its input"),
        ({"activation": lambda x: x * jnp.nan}, "4", "NaNs"),
        ({"end": nnx.sigmoid}, "(output)", "Only the output differs"),
    ],
)
def test_the_first_layer_that_differs_is_named(original, mistake, first, words, width):
    found = interop.compare(original, twin(original, **mistake), torch.randn(2, 3, 4, width))
    assert (found.first, bool(found)) == (first, first is None)
    assert words in str(found)


def test_neither_model_is_changed(original):
    model, statistics = twin(original), original[1].running_mean.clone()
    graph = nnx.graphdef(model)
    assert interop.compare(original, model, np.ones((2, 3, 4, 5), np.float32))
    assert all(layer.training and not layer._forward_hooks for layer in original.modules())
    assert torch.equal(original[1].running_mean, statistics)
    assert nnx.graphdef(model) == graph
    np.testing.assert_array_equal(model.layers[1].mean, statistics)


def test_linen():
    original, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)), torch.randn(4, 3)
    module = linen.Sequential([linen.Dense(3), linen.relu, linen.Dense(3)])
    variables = interop.load_into(abstract_variables(module, x.numpy()), original)
    assert len(interop.compare(original, module.bind(variables), x).layers) == 3
    variables["params"]["layers_2"]["kernel"] = variables["params"]["layers_2"]["kernel"].T
    assert interop.compare(original, module.bind(variables), x).first == "2"
    with pytest.raises(TypeError, match=r"module\.bind"):
        interop.compare(original, module, x)


def test_fused_recurrent_and_attention_layers():
    def run(m, x):
        x = m.rnn(torch.cat([m.a(x), m.b(x)], -1))[0]
        return m.attn(x, x, x)[0]

    parts = {
        "rnn": nn.LSTM(6, 4, batch_first=True),
        "attn": nn.MultiheadAttention(4, 2, batch_first=True),
    }
    original = shaken(TorchParts(run, a=nn.Linear(3, 2), b=nn.Linear(3, 4), **parts))
    empty = Parts(
        lambda m, x: m.attn(m.rnn(m.ab(x))),
        ab=nnx.Linear(3, 6, **rngs()),
        rnn=nnx.RNN(nnx.LSTMCell(6, 4, **rngs())),
        attn=nnx.MultiHeadAttention(2, 4, decode=False, **rngs()),
    )
    rename, x = {(r"^a\.", r"^b\."): "ab."}, torch.randn(2, 5, 3)
    model = interop.load_into(empty, original, rename)
    assert interop.compare(original, model, x, rename=rename)
    for name, bias in (
        ("attn", model.attn.out.bias),
        ("rnn", model.rnn.cell.hf.bias),
        ("b", model.ab.bias),
    ):
        bias[-1] += 1
        assert interop.compare(original, model, x, rename=rename).first == name


def test_layers_without_a_match_are_reported():
    original, x = TorchParts(lambda m, x: m.a(x), a=nn.Linear(3, 3)), torch.randn(2, 3)
    model = interop.load_into(
        Parts(lambda m, x: m.b(x), b=nnx.Linear(3, 3, **rngs())), original, {"^a": "b"}
    )
    found = interop.compare(original, model, x, flax_inputs=[x.numpy()])
    assert found.skipped == ["a"]
    assert "Layers with no match: 1" in str(found)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


MASK = np.array([True, False, False])


@pytest.mark.parametrize(
    ("in_torch", "in_flax"),
    [
        (Output, lambda y: y * 100),
        (lambda y: y.masked_fill(torch.tensor(MASK), -1e9), lambda y: jnp.where(MASK, -1e9, -y)),
        (lambda y: (y.relu(), y), lambda y: (nnx.gelu(y), nnx.relu(y))),
    ],
)
def test_a_wrong_output_cannot_hide(in_torch, in_flax):
    original = TorchParts(lambda m, x: in_torch(m.a(x)), a=nn.Linear(3, 3))
    empty = Parts(lambda m, x: in_flax(m.a(x)), a=nnx.Linear(3, 3, **rngs()))
    model, x = interop.load_into(empty, original), torch.randn(8, 3)
    assert interop.compare(original, model, x).first == "(output)"
    original.run = lambda m, x: "text"
    with pytest.raises(TypeError, match="returns no tensor"):
        interop.compare(original, model, x)
    with pytest.raises(ValueError, match="is offloaded"):
        interop.compare(original, interop.load_into(empty, original, to="host"), x)
