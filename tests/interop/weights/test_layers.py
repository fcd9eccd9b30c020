"""Each kind of layer, in NNX and in linen: torch's outputs, and then torch's weights again."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn
from transformers.pytorch_utils import Conv1D

import interop
from tests.twins import abstract_variables, assert_close, assert_same_state, last, rngs, shaken

VALID, EPS = {"padding": "VALID"}, {"epsilon": 1e-5}


def conv(dimensions, inputs, outputs, groups=1):
    window = (3, 2, 4)[:dimensions]
    options = VALID | {"feature_group_count": groups}
    return (
        lambda: getattr(nn, f"Conv{dimensions}d")(inputs, outputs, window, groups=groups),
        lambda: nnx.Conv(inputs, outputs, window, **options, **rngs()),
        linen.Conv(outputs, window, **options),
        (2, inputs, *[5] * dimensions),
    )


def transposed(dimensions, outputs, flag):
    window, strides = (3, 2, 4)[:dimensions], (2,) * dimensions
    options = VALID | {"transpose_kernel": flag}
    return (
        lambda: getattr(nn, f"ConvTranspose{dimensions}d")(4, outputs, window, strides),
        lambda: nnx.ConvTranspose(4, outputs, window, strides, **options, **rngs()),
        # linen's variables do not show the flag, unless their shape does.
        None if flag and outputs == 4 else linen.ConvTranspose(outputs, window, strides, **options),
        (2, 4, *[3] * dimensions),
    )


CHANNELS_FIRST = {
    **{f"conv{n}d": conv(n, 4, 6) for n in (1, 2, 3)},
    "square conv": conv(2, 3, 3),
    "grouped": conv(2, 4, 6, groups=2),
    "depthwise": conv(1, 4, 4, groups=4),
    **{
        f"transposed{n}d {outputs} {flag}": transposed(n, outputs, flag)
        for n, outputs in ((1, 4), (2, 4), (2, 6), (3, 6))
        for flag in (False, True)
    },
    "grouped and transposed": (
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
        lambda: nnx.Conv(
            4, 6, (3, 3), padding=2, input_dilation=2, feature_group_count=2, **rngs()
        ),
        None,
        (2, 4, 3, 3),
    ),
    "batch norm": (
        lambda: nn.BatchNorm2d(4),
        lambda: nnx.BatchNorm(4, use_running_average=True, **rngs()),
        linen.BatchNorm(use_running_average=True),
        (2, 4, 3, 3),
    ),
    "group norm": (
        lambda: nn.GroupNorm(2, 4),
        lambda: nnx.GroupNorm(4, 2, **EPS, **rngs()),
        linen.GroupNorm(2, **EPS),
        (2, 4, 3, 3),
    ),
    "instance norm": (
        lambda: nn.InstanceNorm2d(4, affine=True),
        lambda: nnx.InstanceNorm(4, **EPS, **rngs()),
        linen.InstanceNorm(**EPS),
        (2, 4, 3, 3),
    ),
}
CHANNELS_LAST = {
    "linear": (lambda: nn.Linear(4, 6), lambda: nnx.Linear(4, 6, **rngs()), linen.Dense(6)),
    "square": (lambda: nn.Linear(4, 4), lambda: nnx.Linear(4, 4, **rngs()), linen.Dense(4)),
    "Conv1D": (lambda: Conv1D(6, 4), lambda: nnx.Linear(4, 6, **rngs()), linen.Dense(6)),
    "square Conv1D": (lambda: Conv1D(4, 4), lambda: nnx.Linear(4, 4, **rngs()), linen.Dense(4)),
    "layer norm": (
        lambda: nn.LayerNorm(4),
        lambda: nnx.LayerNorm(4, **EPS, **rngs()),
        linen.LayerNorm(**EPS),
    ),
    "rms norm": (
        lambda: nn.RMSNorm(4, 1e-5),
        lambda: nnx.RMSNorm(4, **EPS, **rngs()),
        linen.RMSNorm(**EPS),
    ),
    "prelu": (nn.PReLU, nnx.PReLU, linen.PReLU()),
}
LAYERS = CHANNELS_FIRST | {name: (*case, (2, 3, 4)) for name, case in CHANNELS_LAST.items()}


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_match_and_weights_return_bit_for_bit(name):
    make_torch, make_nnx, linen_layer, shape = LAYERS[name]
    original, x = shaken(make_torch()), torch.randn(shape)
    arrange = last if name in CHANNELS_FIRST else lambda x: x.detach().numpy()
    if "Conv1D" not in name:  # Flax's type is enough.
        model = interop.load_into(make_nnx(), original.state_dict())
        assert_close(model(arrange(x)), arrange(original(x)))
        assert_same_state(interop.state_dict(model), original)
    model = interop.load_into(nnx.eval_shape(make_nnx), original)
    assert_close(model(arrange(x)), arrange(original(x)))
    assert_same_state(interop.state_dict(model, like=original), original)
    if linen_layer is not None:
        variables = interop.load_into(abstract_variables(linen_layer, arrange(x)), original)
        assert_close(linen_layer.apply(variables, arrange(x)), arrange(original(x)))
        assert_same_state(interop.state_dict(variables, like=original), original)


def test_a_square_embedding_is_not_transposed():
    original, ids, layer = nn.Embedding(4, 4), np.array([3, 0]), linen.Embed(4, 4)
    model = interop.load_into(nnx.Embed(4, 4, **rngs()), original)
    variables = interop.load_into(abstract_variables(layer, ids), original)
    for got, filled in (model(ids), model), (layer.apply(variables, ids), variables):
        assert_close(got, original(torch.tensor(ids)))
        assert_same_state(interop.state_dict(filled), original)


def test_layers_with_several_axes():
    original, x = nn.Linear(6, 6), torch.randn(5, 2, 3)
    model = interop.load_into(nnx.LinearGeneral((2, 3), (3, 2), axis=(1, 2), **rngs()), original)
    layer = linen.DenseGeneral((3, 2), axis=(1, 2))
    variables = interop.load_into(abstract_variables(layer, x.numpy()), original)
    for got, filled in (model(x.numpy()), model), (layer.apply(variables, x.numpy()), variables):
        assert_close(got, original(x.flatten(1)).reshape(5, 3, 2))
        assert_same_state(interop.state_dict(filled), original)
    norm = shaken(nn.LayerNorm((2, 3)))
    axes = {"reduction_axes": (1, 2), "feature_axes": (1, 2)}
    model = interop.load_into(nnx.LayerNorm(6, **axes, **EPS, **rngs()), norm)
    assert_close(model(x.numpy()), norm(x))
    assert_same_state(interop.state_dict(model, like=norm), norm)
    model = interop.load_into(model, norm, layouts=(layouts := {"*": (1, 0)}))
    assert_close(model(last(x)), last(norm(x)))
    assert_same_state(interop.state_dict(model, layouts=layouts, like=norm), norm)


@pytest.mark.parametrize("memory_width", [8, 6])
@pytest.mark.parametrize("bias", [True, False])
def test_attention(memory_width, bias):
    widths = {"kdim": memory_width, "vdim": memory_width}
    original = shaken(nn.MultiheadAttention(8, 2, bias=bias, batch_first=True, **widths))
    x, memory = torch.randn(2, 3, 8), torch.randn(2, 5, memory_width)
    want, inputs = original(x, memory, memory)[0], (x.numpy(), memory.numpy())
    options = {"in_kv_features": memory_width, "use_bias": bias, "decode": False}
    model = interop.load_into(nnx.MultiHeadAttention(2, 8, **options, **rngs()), original)
    layer = linen.MultiHeadDotProductAttention(2, use_bias=bias)
    variables = interop.load_into(abstract_variables(layer, *inputs), original.state_dict())
    for got, filled in (model(*inputs), model), (layer.apply(variables, *inputs), variables):
        assert_close(got, want)
        assert_same_state(interop.state_dict(filled), original)


def test_attention_with_grouped_heads_from_separate_or_fused_projections():
    sizes = {"q_proj": 8, "k_proj": 4, "v_proj": 4, "o_proj": 8}
    original = nn.ModuleDict({name: nn.Linear(8, size) for name, size in sizes.items()})
    x = torch.randn(2, 3, 8)
    q, k, v = (original[f"{n}_proj"](x).unflatten(2, (-1, 2)).transpose(1, 2) for n in "qkv")
    mixed = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    split = original.state_dict()
    fused = {f"proj.{key}": split[f"o_proj.{key}"] for key in ("weight", "bias")}
    for key in "weight", "bias":
        fused[f"qkv.{key}"] = torch.cat([split[f"{n}_proj.{key}"] for n in "qkv"])
    for state in split, fused:
        empty = nnx.MultiHeadAttention(4, 8, num_kv_heads=2, decode=False, **rngs())
        model = interop.load_into(empty, state)
        assert_close(model(x.numpy()), original["o_proj"](mixed.transpose(1, 2).flatten(2)))
        assert_same_state(interop.state_dict(model, like=state), state)


def gru_with_hidden_bias(inputs, width, rngs):
    cell = nnx.GRUCell(inputs, width, rngs=rngs)
    cell.dense_h = nnx.Linear(width, 3 * width, rngs=rngs)
    return cell


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        (nn.LSTM, nnx.LSTMCell),
        (nn.LSTM, nnx.OptimizedLSTMCell),
        (nn.GRU, gru_with_hidden_bias),
        (nn.RNN, nnx.SimpleCell),
    ],
)
def test_deep_bidirectional_recurrence(kind, cell):
    original, x = kind(3, 4, 2, batch_first=True, bidirectional=True), torch.randn(2, 5, 3)

    def layer(inputs):
        return nnx.Bidirectional(*(nnx.RNN(cell(inputs, 4, **rngs())) for _ in range(2)))

    model = interop.load_into(nnx.eval_shape(lambda: nnx.Sequential(layer(3), layer(8))), original)
    want = original(x)[0]
    assert_close(model(x.numpy()), want)
    back = kind(3, 4, 2, batch_first=True, bidirectional=True)
    back.load_state_dict(interop.to_torch(interop.state_dict(model, like=original)))
    assert_close(back(x)[0].detach().numpy(), want)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        (nn.LSTMCell, linen.LSTMCell(4)),
        (nn.LSTMCell, linen.OptimizedLSTMCell(4)),
        (nn.GRUCell, linen.GRUCell(4)),
        (nn.RNNCell, linen.SimpleCell(4)),
    ],
)
def test_linen_cells(kind, cell):
    original, x, h, c = kind(4, 4), *torch.randn(3, 2, 4)
    is_lstm = kind is nn.LSTMCell
    carry = (c.numpy(), h.numpy()) if is_lstm else h.numpy()
    variables = interop.load_into(abstract_variables(cell, carry, x.numpy()), original)
    (back := kind(4, 4)).load_state_dict(interop.to_torch(interop.state_dict(variables)))
    for module in original, back:
        want = module(x, (h, c))[0] if is_lstm else module(x, h)
        assert_close(cell.apply(variables, carry, x.numpy())[1], want)


def test_a_gru_is_refused_unless_flax_can_hold_its_hidden_bias():
    original, x = nn.GRU(3, 4, batch_first=True), torch.randn(2, 5, 3)
    model = nnx.RNN(nnx.GRUCell(3, 4, **rngs()))
    with pytest.raises(ValueError, match="'bias_hh_l0' has a bias inside the reset gate"):
        interop.load_into(model, original)
    original.bias_hh_l0.data[8:] = 0
    model = interop.load_into(model, original)
    assert_close(model(x.numpy()), original(x)[0])
    assert interop.state_dict(model).keys() == original.state_dict().keys()


@pytest.mark.parametrize("absent", ["bias_ih", "bias_hh"])
def test_one_of_two_biases_is_not_enough(absent):
    state = nn.LSTMCell(3, 4).state_dict()
    del state[absent]
    with pytest.raises(ValueError, match=r"missing .*\n  'bias_ih' and 'bias_hh'"):
        interop.load_into(nnx.OptimizedLSTMCell(3, 4, **rngs()), state)


def test_an_lstm_with_a_projection_is_refused():
    with pytest.raises(ValueError, match="'weight_hr_l0'"):
        interop.load_into(nnx.RNN(nnx.LSTMCell(3, 4, **rngs())), nn.LSTM(3, 4, proj_size=2))


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize(("dim", "axis"), [(0, -1), (2, 0), (None, None)])
def test_weight_norm(norm, dim, axis):
    def make():
        with warnings.catch_warnings(action="ignore"):
            return shaken(norm(nn.Conv1d(4, 6, 3), dim=dim))

    original, x, plain = make(), torch.randn(2, 4, 5), nnx.Conv(4, 6, 3, **VALID, **rngs())
    want = last(original(x))
    model = interop.load_into(plain, original)
    assert_close(model(last(x)), want)
    (back := make()).load_state_dict(interop.to_torch(interop.state_dict(model, like=original)))
    assert_close(last(back(x)), want)
    if dim is not None:
        model = interop.load_into(nnx.WeightNorm(plain, feature_axes=axis, **rngs()), original)
        assert_same_state(interop.state_dict(model, like=original), original)
        assert_close(model(last(x)), want)
    if dim == 0:
        layer = linen.WeightNorm(linen.Conv(6, 3, **VALID))
        variables = interop.load_into(abstract_variables(layer, last(x)), original)
        assert_close(layer.apply(variables, last(x)), want)


def test_a_parameter_of_ones_own_is_taken_as_it_is_unless_told():
    state = {"grid": torch.randn(1, 3, 3, 3), "scale": torch.randn(3, 3)}
    tree = {"grid": jnp.zeros((1, 3, 3, 3)), "scale": jnp.zeros((3, 3))}
    filled = interop.load_into(tree, state, layouts=(layouts := {"grid": (0, 2, 3, 1)}))
    assert_close(filled["grid"], last(state["grid"]))
    assert_close(filled["scale"], state["scale"])
    assert_same_state(interop.state_dict(filled, layouts=layouts, like=state), state)


def test_an_einsum_needs_its_order_stated():
    original, model = nn.Linear(3, 3, bias=False), nnx.Einsum("bi,io->bo", (3, 3), **rngs())
    with pytest.raises(ValueError, match="an Einsum's axes can be in any order"):
        interop.load_into(model, original)
    assert_close(
        interop.load_into(model, original, layouts={"weight": (1, 0)}).kernel, original.weight.T
    )


@pytest.mark.parametrize("layout", ["linear", (0, 2, 1)])
def test_a_layout_that_would_change_nothing_is_refused(layout):
    with pytest.raises(ValueError, match="'w' in layouts matches no key that it could reorder"):
        interop.load_into({"w": jnp.ones((4, 4))}, {"w": torch.ones(4, 4)}, layouts={"w": layout})


def test_a_matrix_takes_a_1x1_convolution_but_not_a_transposed_one():
    model, original = nnx.Linear(4, 4, **rngs()), nn.Conv2d(4, 4, 1)
    assert_close(interop.load_into(model, original).kernel, original.weight[..., 0, 0].T)
    with pytest.raises(ValueError, match="a transposed convolution's"):
        interop.load_into(model, nn.ConvTranspose2d(4, 4, 1))
