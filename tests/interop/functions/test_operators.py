"""Every lowering against torch, in values and gradients, on torch's own operator samples."""

import collections
import os
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import interop
import interop.aten
from interop.aten.registry import LOWERINGS, Call
from interop.functions.exporting import DECOMPOSED, decompositions

aten = torch.ops.aten
# For each operator, how many fp32 calls to check, and half as many of other dtypes.
SAMPLES = int(os.environ.get("OPERATOR_SAMPLES", "4"))
DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool
RANDOM = {op for op, x in LOWERINGS.items() if x.is_random} - {
    aten.scaled_dot_product_attention.default
}
UNSET = {aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default}
ALSO_UNSET = {aten.new_empty.default, aten.new_empty_strided.default, aten.empty_like.default}
# The samples of these functions reach the operators that have none under their own name.
MORE = """__getitem__ cdist conj fft.fft2 fft.irfft2 fft.rfft2 log_softmax softmax
    linalg.vector_norm max_pool2d_with_indices_backward special.xlog1py
    rsub __rmod__ __rpow__ __rdiv__"""
LAYERS = """adaptive_avg_pool avg_pool batch_norm conv embedding group_norm layer_norm linear
    max_pool pad pdist scaled_dot interpolate instance_norm"""
WITH_NUMBERS = """add sub mul div fmod remainder bitwise_and bitwise_or bitwise_xor __lshift__
    __rshift__ fill eq ne lt le gt ge"""
# torch has none for these, or none that their lowerings are meant to have.
NO_GRADIENT = "copy.", "detach.", "remainder.Scalar_Tensor", "as_strided_scatter", "backward"
NO_GRADIENT += ("forward_only",)


class Recorder(TorchDispatchMode):
    """Sees each call once the decompositions are done, as `to_function` does."""

    def __init__(self):
        super().__init__()
        self.table, self.calls = decompositions(LOWERINGS), collections.defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op not in LOWERINGS and op in self.table and not op._schema.is_mutable:
            with self:
                if (result := self.table[op](*args, **kwargs)) is not NotImplemented:
                    return result
        if op in LOWERINGS and all(map(is_plain, tree_leaves((args, kwargs)))):
            sketch = tree_map(
                lambda x: (x.shape, x.dtype) if torch.is_tensor(x) else x, (args, kwargs)
            )
            copies = tree_map(
                lambda x: x.detach().clone() if torch.is_tensor(x) else x, (args, kwargs)
            )
            self.calls[op].setdefault(repr(sketch), copies)
        result = op(*args, **kwargs)
        # Or what a decomposition leaves unset would reach other samples, and differ by run.
        return result.zero_() if op in UNSET or op in ALSO_UNSET else result


def is_plain(x):
    if torch.is_tensor(x):
        return (
            x.layout == torch.strided
            and x.numel() < 50_000
            and x.dtype not in (torch.float64, torch.complex128, torch.complex32)
        )
    return not any(x is dtype for dtype in (torch.float64, torch.complex128, torch.complex32))


def own_samples():
    """Calls that no sample makes: torch decomposes them first, or they only serve gradients."""
    x, n = torch.randn(2, 3, 5, 6), torch.randint(-9, 9, (3, 4))
    y, means, ones = x.clone().requires_grad_(), torch.randn(3), torch.rand(3) + 0.5
    layers = (
        torch.nn.Conv2d(3, 4, 2),
        torch.nn.GroupNorm(2, 4),
        torch.nn.MaxPool2d(2, 1),
        torch.nn.LayerNorm(4),
    )
    pools = torch.nn.AvgPool2d(2, 1, 1), torch.nn.AdaptiveAvgPool2d(3)
    torch.nn.Sequential(*layers, *pools)(y).square().sum().backward()
    torch.nn.Embedding(9, 3, padding_idx=1, scale_grad_by_freq=True)(
        n.abs() % 9
    ).square().sum().backward()
    with torch.inference_mode():
        for name in WITH_NUMBERS.split():
            getattr(aten, name).Scalar(n, 3)
        aten._to_copy(x, dtype=torch.bfloat16), aten._to_copy(x * 9, dtype=torch.int64)
        aten.lt.Scalar(n, 2.5), aten.eq.Scalar(torch.full((2,), 0.1).bfloat16(), 0.1)
        for name in "bitwise_left_shift", "bitwise_right_shift":
            getattr(aten, name).Tensor_Scalar(n, 2)
        for mode in "floor", "trunc":
            aten.div.Scalar_mode(n, -4, rounding_mode=mode)
        for training in True, False:
            aten._native_batch_norm_legit_functional(
                x, ones, means, means, ones, training, 0.1, 1e-5
            )
        aten._native_batch_norm_legit_no_training(x, ones, means, means, ones, 0.1, 1e-5)
        aten.pow.Scalar(2, x), aten.remainder.Scalar_Tensor(7, x), aten.fill.Tensor(x, means[0])
        aten.var.dim(x, [1, 2], False), aten.sort.stable(n, stable=True, descending=True)
        (
            aten._unsafe_view(x, [6, 30]),
            aten.lift_fresh_copy(x),
            aten.copy(x, n[0, :1]),
            aten.alias(x),
        )
        (
            aten._unsafe_index.Tensor(x, [None, n[0] % 3]),
            aten.max(x),
            aten.min(x),
            aten.mean(x),
            aten.prod(x),
        )
        aten._unsafe_index_put(x, [n[0] % 2], means[0], True), aten.index_put(x, [x > 0], means[0])
        z = torch.complex(x, x + 1)
        aten.real(z), aten.imag(z), aten._conj(z), aten.view_as_real(z), aten.detach(x)
        aten._embedding_bag(x[0, 0], n[0] % 5, torch.tensor([0, 1, 1]), False, 1)
        aten._euclidean_dist(x, x + 1)
        aten.as_strided(x.transpose(1, 3), [2, 3], [7, 2], 1)


@pytest.fixture(scope="module")
def calls():
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        # Each sample seeds every backend, which takes most of the time.
        patch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
        torch.manual_seed(0)
        from torch.testing._internal.common_methods_invocations import op_db

        # And each looks for its test by reading the source of the whole stack.
        for module in "common_utils", "opinfo.core":
            patch.setattr(f"torch.testing._internal.{module}.extract_test_fn", lambda: None)
        names = {op._schema.name[6:] for op in LOWERINGS} | set(MORE.split())
        with (recorder := Recorder()):
            own_samples()
        for info in op_db:
            name = info.name.removeprefix("nn.functional.")
            if name in names or name.startswith(tuple(LAYERS.split())):
                for dtype in filter(info.dtypes.__contains__, DTYPES):
                    samples = list(info.sample_inputs("cpu", dtype))
                    for sample in random.Random(0).sample(samples, min(len(samples), 2 * SAMPLES)):
                        with torch.inference_mode(), recorder:
                            info.op(sample.input, *sample.args, **sample.kwargs)
    return recorder.calls


def is_unsupported(op, args):
    """These are refused."""
    if op in (aten.index.Tensor, aten.index_put.default):
        has_mask = any(x is not None and x.dtype == torch.bool for x in args[1])
        return has_mask and (op is aten.index.Tensor or args[2].numel() > 1)
    if op in (aten.as_strided.default, aten.as_strided_scatter.default):
        size, stride, *offset = args[1 + (op is aten.as_strided_scatter.default) :]
        last = sum((n - 1) * step for n, step in zip(size, stride, strict=True)) + sum(
            filter(None, offset)
        )
        return last >= args[0].numel()
    return False


def has_ties(op, args):
    """torch does not say which of two equal values comes first."""
    return (
        op in (aten.topk.default, aten.sort.default) and args[0].unique().numel() < args[0].numel()
    )


def chosen(op, calls):
    usable = [
        call
        for _, call in sorted(calls.items())
        if not (is_unsupported(op, call[0]) or has_ties(op, call[0]))
    ]
    random.Random(0).shuffle(usable)
    is_wide = [
        any(getattr(x, "dtype", 0) == torch.float32 for x in tree_leaves(call)) for call in usable
    ]
    groups = (
        [call for call, own in zip(usable, is_wide, strict=True) if own == wide]
        for wide in (True, False)
    )
    return [
        call
        for group, count in zip(groups, (SAMPLES, SAMPLES // 2), strict=True)
        for call in group[:count]
    ]


def assert_close(got, want, scale=1):
    want = want.detach().resolve_conj()
    assert got.shape == want.shape
    assert got.dtype.name == str(want.dtype).removeprefix("torch.").replace("int64", "int32")
    want = want.to(torch.complex128).numpy()
    tolerance = scale * {"bfloat16": 2e-2, "float16": 3e-3}.get(
        got.dtype.name, 1e-4 * jnp.issubdtype(got.dtype, jnp.inexact)
    )
    size = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(
        np.asarray(got, complex), want, rtol=tolerance, atol=tolerance * min(size, 100)
    )


def check(op, args, kwargs):
    leaves, treedef = jax.tree.flatten((list(args), kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    floats = [
        i
        for i in places
        if leaves[i].dtype == torch.float32 and not any(x in str(op) for x in NO_GRADIENT)
    ]
    floats = floats[:1] if "batch_norm" in str(op) else floats
    floats = floats[:2] if "cross_entropy" in str(op) else floats
    for i in places:
        leaves[i] = leaves[i].clone()
    arrays = {i: interop.to_jax(leaves[i]) for i in places}
    for i in floats:
        leaves[i].requires_grad_()
    args, kwargs = treedef.unflatten(leaves)
    want = op(*args, **kwargs)
    call, wanted = (
        Call(op, LOWERINGS[op], args, want),
        list(want) if isinstance(want, tuple | list) else [want],
    )

    def run(changing):
        result = call(
            *treedef.unflatten([(arrays | changing).get(i, x) for i, x in enumerate(leaves)])
        )
        return result if isinstance(result, list) else [result]

    has_gradient = bool(floats) and wanted[0].requires_grad and wanted[0].dtype == torch.float32
    weights = torch.randn(wanted[0].shape, generator=torch.Generator().manual_seed(0))

    @jax.jit
    def with_gradients(changing):
        loss = lambda changing: (run(changing)[0] * weights.numpy()).sum()  # noqa: E731
        return run(changing), jax.grad(loss)(changing) if has_gradient else {}

    results, gradients = with_gradients({i: arrays[i] for i in floats})
    for got, own in zip(results, wanted, strict=True):
        if got is not None and own is not None:
            assert_close(got, torch.zeros_like(own) if op in UNSET else own)
    if has_gradient and wanted[0].isfinite().all():
        found = torch.autograd.grad(
            wanted[0], [leaves[i] for i in floats], weights, materialize_grads=True
        )
        for i, own in zip(floats, found, strict=True):
            assert_close(jnp.where(own.isfinite().numpy(), gradients[i], own.numpy()), own, scale=5)


@pytest.mark.parametrize(
    "op",
    sorted(LOWERINGS.keys() - RANDOM - {aten.sym_size.int, aten.sym_numel.default}, key=str),
    ids=str,
)
def test_a_lowering(op, calls, exact_products):
    samples = chosen(op, calls[op])
    assert samples
    for args, kwargs in samples:
        if op is aten.scaled_dot_product_attention.default:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        try:
            with warnings.catch_warnings(action="ignore"):
                check(op, args, kwargs)
        except Exception as error:
            error.add_note(
                str(
                    tree_map(
                        lambda x: (x.dtype, x.shape) if torch.is_tensor(x) else x, (args, kwargs)
                    )
                )
            )
            raise


def test_the_share_of_core_aten():
    names = (
        name[6:].partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    operators = (getattr(getattr(aten, name), overload or "default") for name, _, overload in names)
    core = {op for op in operators if torch.Tag.core in op.tags}
    left = sorted(map(str, core - LOWERINGS.keys() - set(DECOMPOSED)))
    assert len(left) <= 0.05 * len(core), left
