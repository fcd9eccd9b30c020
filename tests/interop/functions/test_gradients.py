"""What autograd sees of a module, and what it does not, against torch's own gradients."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import interop
from tests.twins import TorchParts, assert_close

pytestmark = pytest.mark.usefixtures("exact_products")


def with_weight(run):
    return TorchParts(run, w=nn.Parameter(torch.tensor([1.0, 2, 3])), norm=nn.BatchNorm1d(3))


def check(run, x, example=None, **options):
    """Values, gradients and the state that is left. `run` gives a list of tensors."""
    module, x = with_weight(run), x.clone().requires_grad_()
    fn, weights = interop.to_function(module, x if example is None else example, **options)

    def loss(weights, x):
        result = fn(weights, x)
        ys, changed = result if isinstance(result, tuple) else (result, {})
        return sum((i + 1) * y.sum() for i, y in enumerate(ys)), (ys, weights | changed)

    found = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, x.detach().numpy())
    (by_weight, by_input), (ys, state) = jax.block_until_ready(found)
    wanted = module(x)
    (sum((i + 1) * y.sum() for i, y in enumerate(wanted)) + 0 * module.w.sum()).backward()
    gradients = module.w.grad, x.grad
    for got, want in zip((*ys, by_weight["w"], by_input), (*wanted, *gradients), strict=True):
        assert jnp.isfinite(got).all()
        assert_close(got, want)
    for name, want in module.state_dict().items():
        assert_close(state[name], want)


def writes_to_the_detached(m, x):
    whole, part = (x * 2).detach(), (x * 3).detach()
    whole += m.w * x
    part[0] = m.w[0] * x[0]
    return [whole, part]


def writes_without_gradients(m, x):
    with torch.no_grad():
        m.w.clamp_(0, 2.5)
    h = m.w * x
    with torch.no_grad():
        h.clamp_(-1, 1)
        torch.add(h, x, out=h)
        same, normed = h.float(), m.norm(x)
        h.unsqueeze_(0)
    return [h * 2, same, normed * x]


def writes_reach_every_alias(m, x):
    h = m.w * x
    whole, row, repeated = h.detach(), h[1].data, h[0].expand(2, 3).detach()
    first = repeated[0]
    row.detach().unsqueeze_(0).add_(x[:1])
    whole[0] = x[1]
    h.mul_(2)
    return [h, whole, row, repeated + x, first]


def other_ways_to_detach(m, x):
    with torch.inference_mode():
        inferred = m.w * x
    with torch.no_grad(), torch.enable_grad():
        enabled = m.w * x
    rounded = m.w * x
    rounded.data = rounded.round()
    return [y * x for y in (inferred.clone(), enabled, (m.w * x).detach_(), x.data, rounded)]


def in_regions(m, x):
    def branch(x):
        with torch.no_grad():
            h = x * 2
        return h * x + x.detach() * x + x.data * x

    h = m.w * x
    with torch.autocast("cpu", torch.bfloat16):
        narrow = x.detach() @ torch.full((3, 3), 1 / 3)
        with torch.autocast("cpu", enabled=False):
            h.detach().mul_(2)
            inner = [branch(h), torch.cond(x.sum() > 0, branch, torch.sin, (x,))]
    return [narrow.float(), h, *inner]


def checkpoints(m, x):
    return [checkpoint(lambda x: x * m.w, x, use_reentrant=kind) * x for kind in (True, False)]


class Rounded(torch.autograd.Function):
    """Its backward is neither its forward's derivative nor linear."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.shape, ctx.scale = x.shape, scale * x.shape[0] ** -0.5
        with torch.no_grad():
            return x.round()

    @staticmethod
    def backward(ctx, gradient):
        is_small = ctx.saved_tensors[0] < 1.5
        return (gradient.reshape(ctx.shape) * is_small * ctx.scale).clamp(-1, 1), None


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(x, shift):
        return (x + shift).exp(), x.argmax(), x * 2

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(outputs[0])
        ctx.mark_non_differentiable(outputs[2])

    @staticmethod
    def backward(ctx, gradient, _, zeros):
        return gradient * ctx.saved_tensors[0] + zeros, -gradient


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


rounded = Rounded.apply


def custom_functions(m, x):
    InPlace.apply(h := m.w * x)
    return [rounded(m.w * x, -2) * x, *Exponential.apply(x, m.w), h]


X = torch.tensor([[0.5, -1, 2], [0.25, 0.75, -0.125]])


@pytest.mark.parametrize(
    "run",
    [
        writes_to_the_detached,
        writes_without_gradients,
        writes_reach_every_alias,
        other_ways_to_detach,
        in_regions,
        checkpoints,
    ],
)
def test_gradients_stop_where_torchs_do(run):
    check(run, X)


def test_a_custom_function_keeps_its_backward():
    check(custom_functions, X, torch.ones(4, 3), dynamic=[0])


def test_a_custom_function_has_a_second_derivative():
    module = TorchParts(lambda _, x: Exponential.apply(x, x.detach() * 0)[0])
    fn, weights = interop.to_function(module, torch.ones(()))
    assert jax.grad(jax.grad(fn, 1), 1)(weights, jnp.ones(())) == pytest.approx(jnp.e)


def test_a_backward_that_cannot_be_traced_refuses_only_gradients():
    class Peeking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())
        backward = staticmethod(lambda ctx, gradient: gradient * module.w.expand(2, 3))

    module = with_weight(lambda m, x: Peeking.apply(x))
    fn, weights = interop.to_function(module, X)
    assert_close(fn(weights, X), X.sum())
    with pytest.raises(NotImplementedError, match=r"backward of Peeking .* did not save"):
        jax.grad(fn, 1)(weights, X.numpy())


def at_corners(m, x):
    zero, rows = x - x.detach(), x[:, None].clamp(-3, 3)
    return [
        *(fn(x) for fn in (F.softplus, F.mish, F.celu, F.hardswish, F.hardsigmoid)),
        F.softplus(x, beta=100),
        F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
        (zero + 1).std(),
        zero.sinc() + zero.atan2(zero) + zero**zero,
        zero.xlogy(x.abs() + 1) + torch.special.xlog1py(zero, x.abs()),
        torch.cdist(rows, rows, compute_mode="use_mm_for_euclid_dist"),
    ]


def test_gradients_at_corners_and_extremes():
    check(at_corners, torch.tensor([-100.0, -3, 0, 2, 3, 18, 100]))
