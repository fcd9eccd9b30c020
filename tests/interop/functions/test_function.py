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

pytestmark = pytest.mark.usefixtures("exact_products", "small_budgets")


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


def test_a_size_of_one_takes_its_own_branch_of_the_module_as_it_was():
    module = TorchParts(
        lambda m, x: m.drop(m.a(x - x.mean(0) if x.shape[0] > 1 else x)).squeeze(),
        a=nn.Linear(3, 2),
        drop=nn.Dropout(),
    ).eval()
    fn, weights = interop.to_function(module, torch.ones(4, 3), dynamic=[0])
    inputs = [torch.randn(rows, 3) for rows in (1, 2)]
    wanted, weights = list(map(module, inputs)), jax.tree.map(jnp.array, weights)
    module.train().half()
    for x, want in zip(inputs, wanted, strict=True):
        assert_close(jax.jit(fn)(weights, x.numpy()), want)
    assert (module.training, module.a.weight.dtype) == (True, torch.half)


@pytest.mark.parametrize(
    ("dynamic", "kind", "words"),
    [
        ({"input": [0]}, ValueError, r"names 'input', and the examples' arrays are in \[0\]"),
        ({0: 0}, TypeError, "takes lists of axes"),
        ([0], ValueError, "^the module fixes the length of axis 0 of array 0"),
    ],
)
def test_bad_dynamic_axes_are_named(dynamic, kind, words):
    with pytest.raises(kind, match=words):
        interop.to_function(nn.LSTM(2, 2), torch.ones(2, 1, 2), dynamic=dynamic)


def test_an_omitted_argument_takes_the_modules_default():
    class Scaled(nn.Module):
        def forward(self, x, scale=1.0, **options):
            return x * scale + options.get("shift", 0)

    x = jnp.ones(())
    fn, weights = interop.to_function(Scaled(), x, 5.0, kwargs={"shift": 2})
    assert (fn(weights, x, 5.0, shift=2), fn(weights, x, shift=2), fn(weights, x, 5.0)) == (7, 3, 5)
    with pytest.raises(ValueError, match="make it static"):
        jax.jit(fn)(weights, x, 5.0)


def with_buffers(run, persistent=True, **buffers):
    layer = TorchParts(run)
    for name, value in buffers.items():
        layer.register_buffer(name, value, persistent)
    return nn.Sequential(layer)


def test_assigned_buffers_are_returned_and_integers_stay_exact():
    def run(m, x):
        m.mean, m.last, m.count = m.mean * 0.9 + x, m.mean, m.count + 2
        m.count.data = m.count - 1
        m.total.data = m.total.data + x
        return m.last * (m.count % 10) + m.total

    vectors = {name: torch.randn(3) for name in ("mean", "last", "total")}
    module, x = with_buffers(run, count=torch.tensor(123456789), **vectors), torch.randn(3)
    fn, weights = interop.to_function(module, x)
    for _ in range(2):
        y, weights = fn(weights, x)
        assert_close(y, module(x))
    assert weights["0.count"].item() == 123456791
    for name, want in module.state_dict().items():
        assert_close(weights[name], want)


@pytest.mark.parametrize(("size", "persistent"), [(3, False), (1, True), (None, True)])
def test_an_assignment_that_cannot_be_returned_is_refused(size, persistent):
    def run(m, x):
        m.total = x if m.total is None else m.total + x
        return m.total

    module = with_buffers(run, persistent, total=size and torch.ones(size))
    with pytest.raises(ValueError, match=r"the module changes '0\.total'"):
        interop.to_function(module, torch.ones(3))


def test_an_integer_that_needs_64_bits_is_named_and_x64_serves_it():
    fn = converted(lambda x: x.masked_fill(x > 0, torch.iinfo(torch.long).max), N)
    with pytest.raises(OverflowError, match="needs jax_enable_x64"):
        fn(N)
    with jax.enable_x64():
        run = lambda x: (x + 100000) * 100003 % 7  # noqa: E731
        assert_close(converted(run, N)(N), run(N))


def test_a_negative_index_scatters_nothing():
    fn = converted(lambda i: torch.zeros(3).scatter(0, i, 1.0), torch.tensor([0, 1]))
    assert fn(jnp.array([-1, 0])).tolist() == [1, 0, 0]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("width", [4, 110])
def test_nearest_neighbours_are_those_of_torchs_kernel(layout, width):
    x = torch.randn(1, 4, 4, width).contiguous(memory_format=layout)
    run = lambda x: F.interpolate(x, scale_factor=(2.2, 1.2))  # noqa: E731
    assert_close(converted(run, x)(x), run(x))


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
    weights = jax.tree.map(lambda x: 2 * x, weights)
    module.load_state_dict(interop.to_torch(weights, like=module.state_dict()), strict=False)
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
        (lambda x: torch.randint(2, 4, x.shape), 2.5, 0.5),
        (lambda x: x.clone().normal_(1, 0.5) + x.clone().uniform_(1, 2), 2.5, 3**-0.5),
        (lambda x: x.clone().exponential_(2), 0.5, 0.5),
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


def test_an_operators_keywords_reach_its_function():
    run, x = lambda x: torch.linalg.solve(x, x.T + 1, left=False), torch.tensor([[2.0, 1], [0, 3]])

    def solve(a, b, left=True):
        return jnp.linalg.solve(a, b) if left else b @ jnp.linalg.inv(a)

    for own in solve, lambda *args, **kwargs: solve(*args, **kwargs):
        assert_close(converted(run, x, operators={torch.ops.aten.linalg_solve: own})(x), run(x))
    with pytest.raises(TypeError, match="must take left="):
        converted(run, x, operators={torch.ops.aten.linalg_solve: jnp.linalg.solve})(x)


@pytest.mark.parametrize(
    "run",
    [lambda x: x[x > 0], torch.nonzero, lambda x: x * x.sum().item(), lambda x: x if x[0] else -x],
)
def test_a_size_that_depends_on_values_is_refused(run):
    with pytest.raises(NotImplementedError, match="depends on values"):
        converted(run, torch.ones(3))


def test_a_meta_buffer_that_nothing_fills_is_named():
    with torch.device("meta"):
        module = TorchParts(lambda m, x: x * m.scale)
        module.register_buffer("scale", torch.ones(2), persistent=False)
    with pytest.raises(ValueError, match="'scale' is a meta buffer"):
        interop.to_function(module, torch.ones(2))


@pytest.mark.hub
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
