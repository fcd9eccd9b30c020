import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import interop
import jaxcache as jc
from tests import llamas
from tests.twins import TorchParts, assert_close, shaken

pytestmark = pytest.mark.usefixtures("exact_products", "small_budgets", "quick_compiles")


def converted(run, *examples, **options):
    fn, weights = interop.to_function(TorchParts(lambda _, *args: run(*args)), *examples, **options)
    return lambda *args, **kwargs: fn(weights, *args, **kwargs)


def writes_to_views(x):
    y = x.clone()
    y[1:, ::2] *= 2
    y.T[0].add_(1)
    y.diagonal().zero_()
    y.view(-1)[-2:] = 7
    y[y > 1] = -1
    y.detach()[0].mul_(1)
    return y


def stops_gradients(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x * x.detach() / scale + (2 * x).detach().clamp_(0, 1)


N = torch.tensor([[-7, 7, 3], [5, -5, -1]])
PROGRAMS = {
    "views": writes_to_views,
    "detach": stops_gradients,
    "promotion": lambda x: (x.half() * 0.1).float() + N[0, :1] / 2 + (N.to(torch.uint8) + 3)[0, 0],
    "division": lambda x: x.sum() + N // 2 + N % -3 + N.fmod(2) + N.div(-2, rounding_mode="trunc"),
    "indices": lambda x: x[N[1] % 4 - 4][:, [-1, 0]] + x[-1, -3:-1],
    "padding": lambda x: sum(
        F.pad(x[None], (2, 1), mode) for mode in ("circular", "reflect", "replicate")
    ),
    "bicubic": lambda x: F.interpolate(x[None, None], (7, 3), mode="bicubic"),
    "grid": lambda x: F.grid_sample(x[None, None], x.reshape(1, 2, 5, 2) / 2, align_corners=False),
    "fold": lambda x: F.fold(F.unfold(x[None, None], 2) ** 2, (4, 5), 2),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "loss": lambda x: F.cross_entropy(x, torch.tensor([0, 4, -100, 1]), label_smoothing=0.1),
    "normalize": lambda x: (
        F.normalize(x * (x[:, :1] > 0)) * F.softplus(x) + torch.einsum("ij,kj->k", x, x)[:, None]
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_torchs_rules_hold(name):
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    fn, want = converted(PROGRAMS[name], x), PROGRAMS[name](x)
    assert_close(fn(x), want)
    gradient = jax.grad(lambda x: jnp.sin(fn(x)).sum())(x.detach().numpy())
    assert_close(gradient, torch.autograd.grad(want.sin().sum(), x)[0], 1e-4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, lambda *_: nn.TransformerEncoderLayer(4, 2, 8)])
def test_torchs_own_layers(kind):
    module, x = kind(4, 3, 2).eval(), torch.randn(5, 2, 4)
    fn, weights = interop.to_function(module, x)
    assert_close(jax.jit(fn)(weights, x.numpy())[0], module(x)[0])
    gradients = jax.grad(lambda weights: jnp.sin(fn(weights, x)[0]).sum())(weights)
    module(x)[0].sin().sum().backward()
    for name, parameter in module.named_parameters():
        assert_close(gradients[name], parameter.grad, 1e-4)


@pytest.mark.parametrize(("causal", "slots"), [(True, 2100), (False, 2200)])
def test_long_attention_goes_in_blocks(causal, slots):
    q, k, v = torch.randn(1, 4, 2100, 4), *torch.randn(2, 1, 2, slots, 4)
    run = lambda *args: F.scaled_dot_product_attention(*args, is_causal=causal, enable_gqa=True)  # noqa: E731
    fn, arrays = converted(run, q, k, v), interop.to_jax((q, k, v))
    assert_close(fn(*arrays), run(q, k, v))
    assert (
        jax.jit(fn).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
        < 4 * 2100**2 * 4 / 2
    )


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: list
    label: str = "text"


Named = collections.namedtuple("Named", ["total", "nothing"])


class Nested(nn.Module):
    def forward(self, pair, *, extra, times):
        total = (pair.left - pair.right[0]) * times + extra["z"]
        return {"z": Pair(total, [pair.left], "out"), "a": Named(total.sum(), None)}


def test_containers_are_kept_under_jit():
    x = torch.ones(2)
    fn, weights = interop.to_function(
        Nested(), Pair(x, [x]), kwargs={"extra": {"z": x}, "times": 3}
    )
    pair, extra = Pair(jnp.array([5.0, 6.0]), [jnp.ones(2)]), {"z": jnp.ones(2)}
    for run in fn, jax.jit(fn, static_argnames="times"):
        out = run(weights, pair, extra=extra, times=3)
        assert (type(out["z"]), out["z"].label, out["z"].left.tolist()) == (Pair, "out", [13, 16])
        assert out["a"] == Named(29, None)
    assert list(fn(weights, pair, extra=extra)) == ["z", "a"]
    with pytest.raises(ValueError, match=r"input \['times'\] was 3 in the examples"):
        fn(weights, pair, extra=extra, times=4)
    with pytest.raises(TypeError, match=r"input \['extra'\]\['z'\] is in only one"):
        fn(weights, pair)


def test_dynamic_axes_and_vmap(tiny):
    ids = torch.randint(1000, (2, 5))
    encoding = transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    )
    fn, weights = interop.to_function(tiny[1], kwargs=encoding, dynamic=(0, 1))
    for shape in (1, 1), (3, 9):
        ids, mask = torch.randint(1000, shape), torch.ones(shape, dtype=int)
        mask[1:, :3] = 0
        out = jax.jit(fn)(weights, input_ids=ids.numpy(), attention_mask=mask.numpy())
        want = tiny[1](ids, attention_mask=mask, use_cache=False)
        assert type(out) is type(want)
        assert len(jax.tree.leaves(out)) == 1
        assert_close(out.logits[:, -1], want.logits[:, -1], 1e-4)
    one = lambda ids, mask: fn(weights, input_ids=ids[None], attention_mask=mask[None])[0][0]  # noqa: E731
    assert_close(jax.vmap(one)(ids.numpy(), mask.numpy()), np.asarray(out.logits), 1e-4)
    with pytest.raises(OverflowError, match="do not fit in int32"):
        fn(weights, input_ids=ids + 2**40, attention_mask=mask)


def test_inputs_must_be_like_the_examples():
    fn = converted(lambda x: x[x], torch.zeros(3, dtype=int))
    with pytest.raises(ValueError, match=r"input \[0\] is \(4,\), and the function takes \(3,\)"):
        fn(jnp.zeros(4, int))
    with pytest.raises(TypeError, match="is float32, and its example was int32"):
        fn(jnp.zeros(3))
    with pytest.raises(ValueError, match="needs an example of 2 or more"):
        converted(torch.sin, torch.ones(1), dynamic=[0])


def test_sizes_that_must_agree_are_checked():
    fn = converted(torch.add, torch.ones(3), torch.ones(3), dynamic={0: [0], 1: [-1]})
    assert fn(jnp.ones(5), jnp.ones(5)).sum() == 10
    with pytest.raises(ValueError, match=r"input \[1\] is \(4,\)"):
        fn(jnp.ones(5), jnp.ones(4))


def test_a_size_that_the_module_branches_on_is_held_to_its_side():
    fn = converted(lambda x: x * 2 if x.shape[0] > 4 else x, torch.ones(6), dynamic=[0])
    assert fn(jnp.ones(9)).sum() == 18
    with pytest.raises(ValueError, match="the function takes"):
        fn(jnp.ones(3))
    fn = converted(lambda x: x * 2 if x.shape[0] % 4 else x, torch.ones(6), dynamic=[0])
    with pytest.raises(ValueError, match="the function takes"):
        fn(jnp.ones(8))


def test_tied_weights_are_one_and_buffers_get_no_gradient():
    module = TorchParts(
        lambda m, x: m.b(m.norm(m.a(x))),
        a=nn.Linear(3, 3),
        norm=nn.BatchNorm1d(3),
        b=nn.Linear(3, 3),
    )
    module.b.weight, x = module.a.weight, torch.randn(4, 3)
    fn, weights = interop.to_function(shaken(module), x)
    assert weights.keys() == module.state_dict().keys() - {"b.weight"}
    gradients = jax.grad(lambda w: jnp.sin(fn(w, x)).sum())(weights)
    module(x).sin().sum().backward()
    for name, parameter in module.named_parameters():
        assert_close(gradients[name], parameter.grad)
    assert fn.buffers == dict(module.named_buffers()).keys()
    assert not any(gradients[name].any() for name in fn.buffers)
    weights["b.weight"] = weights.pop("a.weight")
    assert_close(fn(weights, x), module(x))
    with pytest.raises(
        ValueError, match=r"'a\.bias' is \(2,\), not \(3,\); 'a\.weight' is missing"
    ):
        fn({k: x for k, x in weights.items() if k != "b.weight"} | {"a.bias": jnp.ones(2)}, x)


def test_training_under_a_budget_follows_torch():
    module = nn.Sequential(
        nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 256)
    )
    x, optimizer = torch.randn(4, 2, 6, 6), torch.optim.SGD(module.parameters(), 0.1)
    fn, weights = interop.to_function(module, x)

    def loss(weights, x):
        y, buffers = fn(weights, x)
        return jnp.square(y).mean(), buffers

    def step(weights, x):
        gradients, buffers = jax.grad(loss, has_aux=True)(weights, x)
        return optax.apply_updates(weights, jax.tree.map(lambda g: -0.1 * g, gradients)) | buffers

    run, weights = jc.stream(step, "2MiB", donate_argnums=0), jc.offload(weights)
    for _ in range(2):
        weights = run(weights, x.numpy())
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    for name, got in interop.to_torch(jc.onload(weights), like=module.state_dict()).items():
        torch.testing.assert_close(got, module.state_dict()[name])


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: F.dropout1d(x[:, None], 0.5), 1, 1),
        (lambda x: torch.rand(x.shape) - torch.rand_like(x), 0, 6**-0.5),
        (lambda x: torch.randn(x.shape) - torch.randn_like(x), 0, 2**0.5),
        (lambda x: torch.randperm(len(x)) / len(x), 0.5, 12**-0.5),
        (
            lambda x: F.scaled_dot_product_attention(x[:, None], *[x[:1, None]] * 2, dropout_p=0.2),
            1,
            0.5,
        ),
    ],
)
def test_random_operators_take_a_key(draw, mean, deviation):
    fn, x = converted(draw, torch.ones(20_000)), jnp.ones(20_000)
    first, again, other = (fn(x, key=jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()  # noqa: PT018
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03)
    with pytest.raises(TypeError, match="give key="):
        fn(x)


@torch.library.custom_op("tests::triple", mutates_args=())
def triple(x: torch.Tensor, shift: float = 1.0) -> torch.Tensor:
    return 3 * x + shift


triple.register_fake(lambda x, shift=1.0: torch.empty_like(x))


class Exotic(nn.Module):
    def forward(self, x):
        y = triple(x)
        return torch.linalg.eigvalsh(y)


def test_missing_operators_are_all_named_with_their_lines_and_can_be_added():
    x = torch.eye(2)
    with pytest.raises(NotImplementedError) as refusal:
        interop.to_function(Exotic(), x)
    for words in (
        "tests.triple",
        "test_function.py:",
        "y = triple(x)",
        "_linalg_eigh",
        "eigvalsh(y)",
    ):
        assert words in str(refusal.value)
    operators = {
        triple: lambda x, shift: 3 * x + shift,
        torch.ops.aten.linalg_eigvalsh: jnp.linalg.eigvalsh,
    }
    fn, weights = interop.to_function(Exotic(), x, operators=operators)
    assert_close(fn(weights, x), Exotic()(x))


@pytest.mark.parametrize("run", [lambda x: x[x > 0], torch.nonzero, lambda x: x * x.sum().item()])
def test_a_size_that_depends_on_values_is_refused(run):
    with pytest.raises(NotImplementedError, match="depends on values"):
        converted(run, torch.ones(3))


def test_a_meta_buffer_that_nothing_fills_is_named():
    with torch.device("meta"):
        module = TorchParts(lambda m, x: x * m.scale)
        module.register_buffer("scale", torch.ones(2), persistent=False)
    with pytest.raises(ValueError, match="'scale' is a meta buffer"):
        interop.to_function(module, torch.ones(2))


@llamas.needs_hub
def test_a_meta_smollm2_runs_from_its_checkpoint_in_half_its_size():
    config, ids = (
        transformers.AutoConfig.from_pretrained(llamas.SMOLLM),
        np.array([[1, 504, 3139, 314]]),
    )
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    fn, specs = interop.to_function(module, ids)
    assert all(x.is_meta for x in (*module.parameters(), *module.buffers()))
    run = jc.stream(fn, jc.report(specs).device_bytes // 2, host_memory=0)
    weights, placed = run.place(interop.read_checkpoint(llamas.SMOLLM), ids)
    assert jc.report(weights).disk_bytes
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llamas.SMOLLM, dtype=torch.float32)
    want = llamas.logits(theirs, ids[0].tolist())
    np.testing.assert_allclose(run(weights, placed).logits[0], want, atol=1e-3)
