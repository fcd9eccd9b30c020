import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import interop
import jaxcache as jc
from tests.values import DTYPES, Record, bits, each_device, random_bytes, random_tensor

COMMON = sorted(
    name
    for name, dtype in vars(torch).items()
    if str(dtype) == f"torch.{name}" and hasattr(jnp, name) and isinstance(dtype, torch.dtype)
)
NARROW = [name for name in COMMON if name.removeprefix("u") in ("int1", "int2", "int4")]


@each_device
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("name", sorted(set(COMMON) - {*NARROW, "complex32"}))
def test_every_common_dtype_crosses_both_ways(name, copy, device):
    data = random_bytes(np.random.default_rng(0), name, 6)
    tensor = torch.tensor(data, device=device).view(getattr(torch, name)).reshape(2, 3)
    with jax.enable_x64(True):
        array = interop.to_jax(tensor, copy=copy)
        back = interop.to_torch(array, copy=copy)
    assert (array.dtype.name, array.shape, bits(array)) == (name, (2, 3), data.tobytes())
    assert array.device.platform == {"cpu": "cpu", "cuda": "gpu"}[device]
    assert (back.dtype, back.device, bits(back)) == (tensor.dtype, tensor.device, data.tobytes())
    pointers = {tensor.data_ptr(), array.unsafe_buffer_pointer(), back.data_ptr()}
    assert len(pointers) == (3 if copy else 1)


@each_device
@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_narrow_integers_are_copied(name, device):
    values = [0, 1, 3] if name[0] == "u" else [-2, -1, 1]
    tensor = torch.tensor(values, dtype=torch.int8, device=device).view(getattr(torch, name))
    array = interop.to_jax(tensor)
    assert (array.dtype.name, array.astype("int8").tolist()) == (name, values)
    assert array.device.platform == {"cpu": "cpu", "cuda": "gpu"}[device]
    back = interop.to_torch(array)
    assert (back.dtype, back.device) == (tensor.dtype, tensor.device)
    assert back.view(torch.int8).tolist() == values
    with pytest.raises(ValueError, match="cannot share its memory"):
        interop.to_jax(tensor, copy=False)


def test_random_strides_come_back_with_like():
    rng = np.random.default_rng(0)
    for _ in range(150):
        value = Record({"b": random_tensor(rng, DTYPES), "a": "text"}, [random_tensor(rng, DTYPES)])
        there = interop.to_jax(value)
        back = interop.to_torch(there, like=value)
        assert (type(back), list(back.first)) == (Record, ["b", "a"])
        for a, b, c in zip(
            *((x.first["b"], x.second[0]) for x in (value, there, back)), strict=True
        ):
            assert bits(a) == bits(b) == bits(c)
            assert (a.dtype, a.device, a.shape) == (c.dtype, c.device, c.shape)
            assert not a.numel() or a.stride() == c.stride()


@each_device
def test_what_dlpack_gets_wrong_or_refuses(device):
    z = torch.tensor([[1 + 2j, 3 - 4j]], device=device)
    x = torch.arange(32.0, device=device)
    value = [z.conj(), z.conj().imag, x[::2], x[:3].expand(2, 3), x[1:]]
    for tensor, array in zip(value, interop.to_jax(value), strict=True):
        assert array.tolist() == tensor.tolist()
        with pytest.raises(ValueError, match=r"value\['k'\] cannot share its memory"):
            interop.to_jax({"k": tensor}, copy=False)
    for tensor in (
        torch.nn.Parameter(x),
        x.reshape(4, 8).T,
        x.cpu().pin_memory() if device == "cuda" else x,
    ):
        for copy in True, False:
            assert (interop.to_jax(tensor, copy=copy) + 0).tolist() == tensor.tolist()


@each_device
def test_a_copy_is_apart_from_its_source(device):
    tensor = torch.ones(64, device=device)
    array = interop.to_jax(tensor)
    tensor += 1
    interop.to_torch(array).add_(5)
    interop.to_torch(tensor).add_(5)
    assert (array.sum(), tensor.sum()) == (64, 128)


def test_tied_tensors_become_one_array():
    w = torch.arange(4.0).reshape(2, 2)
    result = interop.to_jax({"a": w, "b": w.detach(), "t": w.T})
    assert result["a"] is result["b"]
    assert result["t"].tolist() == w.T.tolist()
    back = interop.to_torch(result)
    assert back["a"] is back["b"]
    assert interop.to_torch(result, like={"b": w.half()})["b"].dtype == torch.float16


def test_a_cast_leaves_a_jax_array_on_its_device():
    with jax.default_device(jax.devices()[-1]):
        x = jnp.ones(2)
    assert interop.to_jax(x, "bfloat16").device == x.device


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_copy_is_finished_before_jax_reuses_its_source():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(jnp.zeros(1 << 20))
    torch.cuda._sleep(10**9)
    tensor = interop.to_torch(x)
    step(x).block_until_ready()
    assert tensor.max() == 1


def sources(values, dtype, device):
    tensor = torch.tensor(values, dtype=dtype)
    return [tensor.to(device), tensor.numpy(), jc.offload(tensor, "disk")]


@each_device
def test_wide_types_narrow_only_when_nothing_is_lost(device):
    for source in sources([2**31 - 1, -5], torch.int64, device):
        assert interop.to_jax(source).tolist() == [2**31 - 1, -5]
    for source in sources([2**40, 1], torch.int64, device):
        with pytest.raises(OverflowError, match=r"value\[0\] holds int64 .* int32"):
            interop.to_jax([source])
    for source in sources([0.1], torch.float64, device):
        with pytest.raises(TypeError, match=r"value\[0\] is float64.* give dtype="):
            interop.to_jax([source])
        assert interop.to_jax(source, "float32").tolist() == [np.float32(0.1)]


@each_device
@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        ("float16", [65519.0, np.inf, np.nan], [1.0, -65520.0, np.nan]),
        ("float8_e4m3fn", [460.0, -1.3], [500.0]),
        ("float8_e4m3fn", [np.nan, 2.0], [np.inf]),
        ("float8_e5m2", [-np.inf, 57344.0], [1e5]),
        ("float4_e2m1fn", [1.5, -6.0], [9.0]),
    ],
)
def test_a_cast_rounds_and_an_overflow_raises(dtype, fits, overflows, device):
    for source in [*sources(fits, torch.float32, device), jnp.array(fits)]:
        result, ids = interop.to_jax([source, torch.arange(2)], dtype)
        assert (result.dtype.name, ids.dtype.name) == (dtype, "int32")
        expected = np.float32(fits).astype(dtype)
        np.testing.assert_array_equal(np.asarray(result, "float32"), expected.astype("float32"))
    for source in [*sources(overflows, torch.float32, device), jnp.array(overflows)]:
        with pytest.raises(OverflowError, match=rf"value\['w'\] .* do not fit in {dtype}"):
            interop.to_jax({"w": source}, dtype)


def test_like_is_matched_by_path_and_restores_dtypes():
    conv = torch.nn.Conv3d(2, 3, 2).to(memory_format=torch.channels_last_3d)
    like = conv.state_dict() | {
        "ids": torch.arange(3),
        "wide": torch.ones(2, device="meta").double(),
    }
    value = jax.jit(lambda x: x)(interop.to_jax(dict(like, wide=np.ones(2)), torch.bfloat16))
    back = interop.to_torch(value | {"new": jnp.ones(1, "int8")}, like=like)
    assert back.pop("new").dtype == torch.int8
    assert {k: (x.dtype, x.stride()) for k, x in back.items()} == {
        k: (x.dtype, x.stride()) for k, x in like.items()
    }
    assert torch.equal(back["weight"], conv.weight.bfloat16().float())
    for value, like, error, message in [
        (jnp.ones(2), torch.ones(3), ValueError, r"is \(2,\), and its like is \(3,\)"),
        (jnp.full(1, 1e6), torch.ones(1).half(), OverflowError, "do not fit in float16"),
        (jnp.full(1, 300), torch.ones(1).byte(), OverflowError, "do not fit in uint8"),
        (jnp.full(1, 1j), torch.ones(1), TypeError, "is complex"),
        ({"a": jnp.ones(1)}, {"b": torch.ones(1)}, ValueError, r"no tensor at value\['a'\]"),
    ]:
        with pytest.raises(error, match=message):
            interop.to_torch(value, like)
    with pytest.raises(ValueError, match="must change to match"):
        interop.to_torch(jnp.ones((2, 3)), torch.ones(3, 2).T, copy=False)


def test_to_torch_takes_arrays_wherever_they_lie():
    x = jnp.arange(8, dtype="bfloat16")
    mesh = jax.make_mesh((4,), "x", devices=jax.devices("cpu"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    for array in sharded, jc.offload(x), jc.offload(x, "disk"), np.asarray(x):
        tensor = interop.to_torch(array)
        assert (tensor.dtype, tensor.device.type) == (torch.bfloat16, "cpu")
        assert tensor.tolist() == list(range(8))
    with pytest.raises(ValueError, match="cannot share its memory"):
        interop.to_torch(sharded, copy=False)
    with pytest.raises(TypeError, match=r"value\[0\] is a PRNG key"):
        interop.to_torch([jax.random.key(0)])
    with pytest.raises(TypeError, match=r"torch\.bits8, which JAX has not"):
        interop.to_jax(torch.ones(1, dtype=torch.uint8).view(torch.bits8))


def test_half_precision_complex_is_refused():
    with pytest.raises(TypeError, match="complex32, which JAX has not"):
        interop.to_jax(torch.ones(2, dtype=torch.half).view(torch.complex32))
