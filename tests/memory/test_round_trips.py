"""Every entry point, on the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.layout import Format, Layout

import interop  # noqa: F401 (adds torch)
import jaxcache as jc
from jaxcache.memory import bundles
from tests.values import assert_same, bits, each_device, each_tier, random_value


def by_offload(value, tier, check, to=None):
    check(jc.onload(jc.offload(value, tier), to))


def by_pack(value, tier, check, to=None):
    check(jc.onload(jc.pack(value, tier), to))


def by_both_tiers(value, tier, check, to=None):
    first = "disk" if tier == "host" else "host"
    moved = jc.offload([jc.offload(value, first), jc.pack(value, first)], tier)
    assert getattr(jc.report(moved), f"{first}_bytes") == 0
    for back in jc.onload(moved, to):
        check(back)


def by_cache(value, tier, check, to=None):
    cache = jc.IntermediatesCache.from_dataloader([{"v": value}], to, tier)
    check(cache.fetch(0)["v"])
    for batch in cache.update(0, {"w": value}).iter("w"):
        check(batch["w"])


def by_stages(value, tier, check, to=None):
    stages = jc.Stages({"a": value, "b": [value, np.ones(2, np.int8)]}, tier, onload_device=to)
    with stages.use("a", prefetch="b") as back:
        check(back)
    with stages.use("b") as back:
        check(back[0])


each_way = pytest.mark.parametrize(
    "trip", [by_offload, by_pack, by_both_tiers, by_cache, by_stages]
)


@each_way
@each_tier
def test_random_values_come_back_the_same(trip, tier):
    for seed in range(40):
        value = random_value(np.random.default_rng(seed))
        trip(value, tier, lambda back, value=value: assert_same(value, back))


@each_way
@each_tier
@each_device
def test_layouts_and_views(trip, tier, device):
    a = torch.arange(48.0, device=device).reshape(8, 6)
    raw = torch.arange(40, dtype=torch.uint8, device=device)
    weight = torch.randn(6, 6, 1, 3, 3, device=device).to(memory_format=torch.channels_last_3d)
    assert weight.stride() == (54, 1, 54, 18, 6)
    value = [weight, a.T, a, a[:4], a[2:6], a[:, ::2], raw[3:30], raw[8:24].view(torch.float64)]
    value += [torch.arange(3, device=device).expand(4, 3), (a + 1)[::2, 1::2], (a + 2)[5:]]

    def check(back):
        assert_same(value, back)
        assert len({tensor.untyped_storage().data_ptr() for tensor in back[1:6]}) == 1
        assert len({tensor.untyped_storage().data_ptr() for tensor in back}) == 6

    trip(value, tier, check)


@each_way
@each_tier
@each_device
def test_torch_flags_are_resolved(trip, tier, device):
    z = torch.tensor([1 + 2j, 3 - 4j], device=device)
    value = [
        z.conj(),
        z.conj().imag,
        torch.nn.Parameter(z.real.clone()),
        z.real.clone().requires_grad_() * 2,
    ]
    value += [torch.ones(2).pin_memory()] if device == "cuda" else []
    with torch.inference_mode():
        value.append(z.real + 1)

    def check(back):
        assert [x.tolist() for x in back] == [x.tolist() for x in value]
        assert not any(x.requires_grad or x.is_conj() or x.is_neg() for x in back)

    trip(value, tier, check)


@each_way
@each_tier
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_unusual_dtypes(trip, tier):
    raw = torch.arange(8, dtype=torch.uint8)
    value = [raw.clone().view(dtype) for dtype in (torch.int4, torch.complex32, torch.bits8)]
    value += [np.array(["ab", "c"]), np.arange(3, dtype=">i4"), np.zeros(2, "i1,f8")["f1"]]
    value += [jnp.arange(3, dtype=jnp.int4), jnp.asarray(1.5), jax.random.key(1, impl="rbg")]

    def check(back):
        assert [x.dtype for x in back] == [x.dtype for x in value]
        assert list(map(bits, back[:-1])) == list(map(bits, value[:-1]))
        assert back[-2].weak_type
        assert back[-1] == value[-1]

    trip(value, tier, check)


@each_way
@each_tier
def test_jax_arrays_keep_their_width_and_device_whatever_the_settings_are_by_then(trip, tier):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[2]):
        value = [jnp.array([2**40 + i]) for i in range(40)] + [jnp.full(1 << 17, 0.1, "float64")]
    trip(value, tier, lambda back: assert_same(value, back))


@each_way
@each_tier
def test_large_and_many_arrays(trip, tier):
    rng = np.random.default_rng(0)
    big = rng.random((1500, 1500), np.float32)
    value = [jnp.array(big), torch.tensor(big).T, big[::-1], big[:, ::3].copy().T]
    value += [jax.device_put(value[0], Format(Layout((1, 0)), value[0].sharding))]
    value += [jnp.array(big[i, : 1 + i % 3]) for i in range(40)] + [jnp.asarray(2.0)]

    def check(back):
        assert list(map(bits, back)) == list(map(bits, value))
        assert (back[1].stride(), back[2].strides) == ((1, 1500), (-6000, 4))
        assert back[4].format == value[4].format
        assert {x.sharding.memory_kind for x in back[4:]} == {"device"}
        assert back[-1].weak_type

    trip(value, tier, check)


@each_way
@each_tier
@pytest.mark.parametrize("in_mesh", [False, True])
def test_shardings_come_back(trip, tier, in_mesh):
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    specs = [jax.P("x", "y"), jax.P(None, "x"), jax.P()] * 33
    value = [jax.device_put(x + i, jax.NamedSharding(mesh, s)) for i, s in enumerate(specs)]
    value += [jax.device_put(x + i, jax.devices("cpu")[3]) for i in range(2)]

    def check(back):
        assert [a.sharding for a in back] == [a.sharding for a in value]
        assert list(map(bits, back)) == list(map(bits, value))

    with jax.set_mesh(mesh if in_mesh else None):
        trip(value, tier, check)


@each_way
@each_tier
@each_device
def test_a_device_applies_at_every_depth(trip, tier, device):
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    value = {"deep": [(torch.tensor(x).T, x.T[::-1]), jnp.array(x), jnp.array(x + 1)]}
    expected = [x.T.tolist(), x.T[::-1].tolist(), x.tolist(), (x + 1).tolist()]
    for to in jax.devices("cpu")[2], torch.empty(0, device=device).device:

        def check(back, to=to):
            arrays = [*back["deep"][0], *back["deep"][1:]]
            assert [array.device for array in arrays] == [to] * 4
            assert [array.tolist() for array in arrays] == expected

        trip(value, tier, check, to)


@each_way
@pytest.mark.filterwarnings("ignore:.*(prototype|deprecated|Sparse).*:UserWarning")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("meta", lambda: torch.ones(2, device="meta")),
        ("sparse", lambda: torch.eye(2).to_sparse()),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
        ("quantized", lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)),
        ("subclass", lambda: torch.ones(2).as_subclass(type("Mine", (torch.Tensor,), {}))),
        ("freed", lambda: (x := torch.ones(2), x.untyped_storage().resize_(0))[0]),
        ("masked", lambda: np.ma.ones(2)),
    ],
)
def test_what_is_more_than_its_bytes_is_refused_by_name(trip, kind, make):
    with pytest.raises(TypeError, match=rf"\['leaf'\]\[1\] is .*{kind}"):
        trip({"leaf": [0, make()]}, "host", print)


@each_tier
def test_the_kernels_that_accelerators_pack_with(tier, monkeypatch):
    monkeypatch.setattr(bundles.Bundle, "is_on_cpu", False)
    monkeypatch.setattr(bundles, "_LARGEST_BUNDLE", 4096)
    value = [jnp.arange(n * 60.0).reshape(n, 60) for n in range(1, 9)] + [jnp.float32(3)] * 2
    packed = jc.pack(value, tier)
    assert 1 < len(packed.contents()) < 9
    assert_same(value, jc.onload(packed))


@each_tier
def test_packing_makes_one_buffer_for_each_framework(tier):
    value = [make(i + 1) for i in range(50) for make in (torch.ones, np.ones, jnp.ones)]
    packed = jc.pack(value, tier)
    assert getattr(jc.report(packed), f"{tier}_bytes") == sum(x.nbytes for x in value)
    assert len(packed.flats) == 1
    starts = [tensor.data_ptr() for tensor in jc.onload(packed)[::3]]
    assert np.diff(starts).tolist() == [256] * 49


@each_tier
@each_device
def test_a_tensor_can_still_grow(tier, device):
    assert len(jc.onload(jc.offload(torch.ones(3, device=device), tier)).resize_(10)) == 10


@each_tier
def test_only_the_bytes_in_use_are_kept(tier):
    a = torch.ones(100, 100)
    for value, nbytes in [([a, a.T, a[:]], 40_000), ([a[:4], a[2:6]], 2400), (a[:, 0], 400)]:
        assert getattr(jc.report(jc.offload(value, tier)), f"{tier}_bytes") == nbytes
        assert jc.report(value).host_bytes == nbytes


@each_tier
@pytest.mark.parametrize("shape", [(64,), (1 << 20,)])
def test_a_snapshot_is_apart_from_its_source_and_its_copies(tier, shape):
    tensor = torch.ones(shape)
    value = [tensor, tensor.numpy(), jax.dlpack.from_dlpack(tensor), jax.dlpack.from_dlpack(tensor)]
    parked = [jc.offload(value, tier), jc.pack(value, tier)]
    tensor += 1
    for first in jc.onload(parked):
        first[0] += 1
        first[1] += 1
    assert {float(x.max()) for back in jc.onload(parked) for x in back} == {1.0}


@each_tier
def test_a_streamed_function_takes_offloaded_tensors(tier, small_budgets):
    table, ids = torch.arange(60.0).reshape(6, 10).T, np.array([7, 2])
    parked = jc.offload(table, tier)
    rows, part, total = jc.stream(lambda t, i: (t[i], t[2:4], t.sum(0)))(parked, ids)
    assert (rows.tolist(), part.tolist()) == (table[ids].tolist(), table[2:4].tolist())
    assert total.tolist() == table.sum(0).tolist()
    assert np.asarray(parked.row(3).astype(np.int8)).tolist() == table[3].tolist()
