import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import linen, nnx
from torch import nn

import interop
from tests.twins import (
    Parts,
    TorchParts,
    abstract_variables,
    assert_close,
    assert_same_state,
    last,
    rngs,
    shaken,
)


def linear(inputs, outputs):
    return nnx.Linear(inputs, outputs, **rngs())


def test_renames_apply_in_order_and_are_undone_with_or_without_the_source():
    blocks = [TorchParts(fc1=nn.Linear(3, 3), ln=shaken(nn.LayerNorm(3))) for _ in range(11)]
    original = TorchParts(h=blocks)
    empty = Parts(blocks=[Parts(up=linear(3, 3), norm=nnx.LayerNorm(3, **rngs())) for _ in blocks])
    rename = {r"^h\.(\d+)\.": r"blocks.\1.", "fc1": "middle", "middle": "up", r"\.ln\.": ".norm."}
    model = interop.load_into(empty, original, rename)
    assert_close(model.blocks[10].up.kernel, blocks[10].fc1.weight.T)
    assert_same_state(interop.state_dict(model, rename), original)
    assert_same_state(interop.state_dict(model, rename, like=original), original)


@pytest.mark.parametrize(
    "rename", [{r"^net\.": ""}, {r"net\.a\.": "a."}, {r"^(?:net|model)\.a": "a"}, {r"^\w+\.a": "a"}]
)
def test_a_rule_that_loses_text_is_not_guessed_backwards(rename):
    original = TorchParts(net=TorchParts(a=nn.Linear(2, 3)))
    model = interop.load_into(Parts(a=linear(2, 3)), original, rename)
    with pytest.raises(ValueError, match=r"cannot be undone .* give like="):
        interop.state_dict(model, rename)
    assert_same_state(
        interop.state_dict(model, rename, like=original.to_empty(device="meta")),
        {
            "net.a.weight": torch.tensor(np.asarray(model.a.kernel).T),
            "net.a.bias": torch.tensor(np.asarray(model.a.bias)),
        },
    )


@pytest.mark.parametrize("rename", [{"^a": "b"}, {r"^module\.a": "b"}])
def test_wrappers_are_dropped_wherever_they_are(rename):
    inner = nn.Linear(2, 3)
    state = {f"module.a._orig_mod.{key}": x for key, x in inner.state_dict().items()}
    model = interop.load_into(Parts(b=linear(2, 3)), state, rename)
    assert_close(model.b.kernel, inner.weight.T)
    assert_same_state(interop.state_dict(model, rename, like=state), state)
    real = interop.load_into(Parts(module=linear(2, 3)), TorchParts(module=inner))
    assert_close(real.module.kernel, inner.weight.T)


def test_sequences_need_no_rule():
    original = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Sequential(nn.Linear(3, 3)))
    x = torch.randn(2, 3)
    empty = nnx.Sequential(linear(3, 3), nnx.relu, nnx.Sequential(linear(3, 3)))
    assert_close((model := interop.load_into(empty, original))(x.numpy()), original(x))
    assert_same_state(interop.state_dict(model), original)
    layer = linen.Sequential([linen.Dense(3), linen.relu, linen.Sequential([linen.Dense(3)])])
    variables = interop.load_into(abstract_variables(layer, x.numpy()), original)
    assert_close(layer.apply(variables, x.numpy()), original(x))


def test_splitting_and_fusing_unequal_parts():
    parts = TorchParts(a=nn.Linear(3, 4), b=nn.Linear(3, 2))
    fuse, split, x = {("^b", "^a"): "both"}, {"both": ("b", "a")}, torch.randn(5, 3)
    fused = interop.load_into(Parts(both=linear(3, 6)), parts, fuse)
    assert_close(fused.both(x.numpy()), torch.cat([parts.b(x), parts.a(x)], 1))
    assert_same_state(interop.state_dict(fused, fuse, like=parts), parts)
    state = interop.to_torch(interop.state_dict(fused))
    apart = interop.load_into(Parts(a=linear(3, 4), b=linear(3, 2)), state, split)
    assert_same_state(interop.state_dict(apart), parts)
    assert_same_state(interop.state_dict(apart, split), state)
    with pytest.raises(ValueError, match=r"give 6 rows, and 'both\.kernel' takes 7"):
        interop.load_into(Parts(both=linear(3, 7)), parts, fuse)
    with pytest.raises(ValueError, match=r"'both\.weight' is \(6, 3\), .* takes \(7, 3\)"):
        interop.load_into(Parts(a=linear(3, 4), b=linear(3, 3)), state, split)
    with pytest.raises(ValueError, match=r"'both\.weight' \(6, 3\), renamed to 'b\.weight'"):
        interop.load_into(Parts(a=linear(3, 4)), state, split)


def stacked(count, make):
    return nnx.eval_shape(lambda: nnx.vmap(lambda _: make())(jnp.arange(count)))


def test_stacking_counts_in_numbers_and_nests():
    original = TorchParts(
        h=[TorchParts(experts=[nn.Linear(2, 3) for _ in range(2)]) for _ in range(11)]
    )
    empty = stacked(11, lambda: nnx.vmap(lambda _: linear(2, 3))(jnp.arange(2)))
    rename = {r"h\.(\d+)\.": interop.Stack(""), r"experts\.(\d+)\.": interop.Stack("")}
    model = interop.load_into(empty, original, rename)
    assert_close(model.kernel[10, 1], original.h[10].experts[1].weight.T)
    assert_same_state(interop.state_dict(model, rename, like=original), original)
    state = {key: x for key, x in original.state_dict().items() if key != "h.3.experts.0.bias"}
    with pytest.raises(ValueError, match=r"'bias' is \(11, 2, 3\), and the checkpoint has it for"):
        interop.load_into(empty, state, rename)


def test_a_stack_is_undone_without_the_source():
    original = TorchParts(h=[nn.Linear(2, 2) for _ in range(3)])
    rename = {r"^h\.(\d+)\.": interop.Stack("layers.")}
    model = interop.load_into(Parts(layers=stacked(3, lambda: linear(2, 2))), original, rename)
    assert_same_state(interop.state_dict(model, rename), original)


class GPT2Block(nnx.Module):
    def __init__(self):
        self.ln_1, self.ln_2 = (nnx.LayerNorm(8, epsilon=1e-5, **rngs()) for _ in range(2))
        self.attn = nnx.MultiHeadAttention(2, 8, decode=False, **rngs())
        self.mlp = Parts(c_fc=linear(8, 32), c_proj=linear(32, 8))

    def __call__(self, x):
        x += self.attn(self.ln_1(x), is_causal=True)
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self):
        self.wte, self.wpe = nnx.Embed(20, 8, **rngs()), nnx.Embed(9, 8, **rngs())
        self.h = nnx.vmap(lambda _: GPT2Block())(jnp.arange(3))
        self.ln_f = nnx.LayerNorm(8, epsilon=1e-5, **rngs())
        self.lm_head = nnx.Linear(8, 20, use_bias=False, **rngs())

    def __call__(self, ids):
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.h)
        return self.lm_head(self.ln_f(x))


GPT2_RULES = {
    r"^transformer\.": "",
    r"^h\.(\d+)\.": interop.Stack("h."),
    "c_attn": ("query", "key", "value"),
    r"attn\.c_proj": "attn.out",
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    sizes = {"vocab_size": 20, "n_positions": 9, "n_embd": 8, "n_layer": 3, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = shaken(transformers.GPT2LMHeadModel(config))
    model.save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    return model, folder


@pytest.mark.parametrize("told_by", ["module", "config", "layouts"])
def test_gpt2_scanned_and_back(gpt2, told_by, tmp_path):
    original, folder = gpt2
    source = {"module": original, "config": folder, "layouts": original.state_dict()}[told_by]
    layouts = {"*.c_*": "conv1d"} if told_by == "layouts" else None
    model, ids = interop.load_into(nnx.eval_shape(GPT2), source, GPT2_RULES, layouts), [[3, 1, 4]]
    assert_close(model(jnp.array(ids)), original(torch.tensor(ids)).logits, 1e-4)
    assert_same_state(interop.state_dict(model, GPT2_RULES, layouts, source), original)

    nnx.update(model, jax.tree.map(lambda x: x * 1.1, nnx.state(model, nnx.Param)))
    model.lm_head.kernel[...] += 0.1 * jnp.arange(20)  # which unties it
    tuned = interop.state_dict(model, GPT2_RULES, layouts, source, lazy=True)
    interop.write_checkpoint(tmp_path, tuned, like=original if told_by == "module" else folder)
    back, info = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_close(model(jnp.array(ids)), back(torch.tensor(ids)).logits, 1e-4)


@pytest.mark.parametrize("layouts", [None, {"*.c_attn": "conv1d", "*.mlp.*": "conv1d"}])
def test_a_square_matrix_is_doubted_beside_one_that_is_turned(gpt2, layouts):
    with pytest.raises(
        ValueError, match=r"3 ambiguous:\n.*0\.attn\.c_proj\.weight' is square"
    ) as e:
        interop.load_into(nnx.eval_shape(GPT2), gpt2[0].state_dict(), GPT2_RULES, layouts)
    assert ("is its layout 'conv1d'?" in str(e.value)) == (layouts is None)


def test_compare_follows_splits_and_scans(gpt2):
    model, ids = (
        interop.load_into(nnx.eval_shape(GPT2), gpt2[1], GPT2_RULES),
        torch.tensor([[3, 1]]),
    )
    found = interop.compare(gpt2[0], model, ids, rename=GPT2_RULES)
    assert (found.first, found.skipped, len(found.layers)) == (None, [], 23)
    model.h.attn.key.bias[1] += 1
    found = interop.compare(gpt2[0], model, ids, rename=GPT2_RULES)
    assert found.first == "transformer.h.1.attn.c_attn"


def test_a_linear_after_a_flattened_convolution():
    original = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(24, 5))
    layers = nnx.Conv(3, 4, (2, 2), padding="VALID", **rngs()), lambda x: x.reshape(2, -1)
    empty, x = nnx.Sequential(*layers, linear(24, 5)), torch.randn(2, 3, 3, 4)
    found = interop.compare(original, interop.load_into(empty, original), x)
    assert found.first == "2"
    assert "interop.Flattened" in str(found)
    model = interop.load_into(empty, original, layouts=(layouts := {"2": interop.Flattened(4)}))
    assert_close(model(last(x)), original(x))
    assert interop.compare(original, model, x)
    assert_same_state(interop.state_dict(model, layouts=layouts), original)
    with pytest.raises(ValueError, match="24 inputs are not 5 channels"):
        interop.load_into(empty, original, layouts={"2": interop.Flattened(5)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"(": "x"}}, "is no regular expression"),
        ({"rename": {"weight": r"\2"}}, "the rule for 'weight' is faulty"),
        ({"rename": {"(w)": interop.Stack("")}}, "'w' in 'weight', no number"),
        ({"rename": {"w": 3}}, "rename gives 3"),
        ({"rename": [("a", "b")]}, "not a dict"),
        ({"rename": {"bias": "weight"}}, "both fill 'kernel'"),
        ({"layouts": {"*": "dense"}}, "layouts gives 'dense'"),
        ({"layouts": {"fc": "linear"}}, "'fc' in layouts matches no key"),
        ({"keep": ["head"]}, "'head' in keep matches none"),
        ({"to": "gpu"}, "not a tier"),
    ],
)
def test_faulty_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        interop.load_into(linear(2, 3), nn.Linear(2, 3), **options)


@pytest.mark.parametrize(("weights", "biases"), [((0, 1, 3), (0, 1, 3)), ((0, 1, 2), (1, 2, 3))])
def test_a_stack_with_a_layer_left_out_is_refused(weights, biases):
    state = {f"{i}.weight": torch.ones(2, 2) for i in weights}
    state |= {f"{i}.bias": torch.ones(2) for i in biases}
    with pytest.raises(ValueError, match="the checkpoint has it for layers"):
        interop.load_into(stacked(3, lambda: linear(2, 2)), state, {r"(\d)\.": interop.Stack("")})
