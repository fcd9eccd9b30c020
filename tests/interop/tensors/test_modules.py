import copy
import dataclasses
import gc

import numpy as np
import pytest
import torch
from torch import nn

import interop
import jaxcache as jc
from interop.tensors.changes import checksums
from jaxcache.memory.spill import Extent
from tests.values import assert_same, bits, each_device, each_tier, random_tensor


def video_net(device):
    torch.manual_seed(0)
    layers = nn.Conv3d(3, 96, 3), nn.BatchNorm3d(96), nn.Conv3d(96, 96, (1, 3, 3)), nn.SiLU()
    net = nn.Sequential(*layers).to(device, memory_format=torch.channels_last_3d)
    assert net[2].weight.stride() == (864, 1, 864, 288, 96)
    return net, torch.randn(2, 3, 4, 8, 8, device=device)


def state(module):
    return {name: (bits(x), x.stride(), x.dtype) for name, x in module.state_dict().items()}


@each_tier
@each_device
def test_a_channels_last_network_gives_the_same_bits_and_keeps_its_statistics(tier, device):
    net, x = video_net(device)
    plain, parameters = copy.deepcopy(net), list(net.parameters())
    stages = interop.module_stages({"vae": net}, tier)
    for _ in range(3):
        with stages.use("vae") as staged:
            assert staged is net
            assert torch.equal(net(x), plain(x))
            assert state(net) == state(plain)
        assert jc.report(stages).device_bytes == 0
    stages.close()
    assert state(net) == state(plain)
    assert all(
        a is b and type(a) is nn.Parameter
        for a, b in zip(net.parameters(), parameters, strict=True)
    )
    assert net(x.cpu()).shape == (2, 96, 2, 4, 4)


@each_tier
def test_random_buffers_and_their_views_come_back_the_same(tier):
    for seed in range(20):
        rng, modules = np.random.default_rng(seed), {name: nn.Module() for name in "ab"}
        tensors = [random_tensor(rng) for _ in range(4)]
        tensors += [tensors[0], tensors[1].swapaxes(0, -1), tensors[2].detach()]
        before = [tensor.detach() for tensor in tensors]
        before[4] = before[0]
        for i, tensor in enumerate(tensors):
            modules["ab"[rng.integers(2)]].register_buffer(f"t{i}", tensor)
        with interop.module_stages(modules, tier).use("a", "b"):
            assert_same(before, tensors)


@each_tier
@each_device
def test_ties_hold_across_stages(tier, device):
    embed, head = nn.Embedding(5, 4), nn.Linear(4, 5)
    head.weight = embed.weight
    stages = interop.module_stages({"in": embed, "out": head}, tier, onload_device=device)
    assert getattr(jc.report(stages), f"{tier}_bytes") == 100
    with stages.use("in", prefetch="out"):
        embed.weight.data.fill_(2)
        assert sum(dataclasses.astuple(jc.report(stages))) == 200
    with stages.use("out"):
        assert head.weight is embed.weight
        assert (head.weight.device.type, head.weight.sum()) == (device, 40)


def swap_rows(m):
    m.weight.data[[0, 1]] = m.weight.data[[1, 0]]


def step(m):
    m(m.bias.detach()).sum().backward()
    torch.optim.SGD(m.parameters(), 0.1).step()


def under_inference_mode(m):
    with torch.inference_mode():
        m.register_buffer("made", m.bias + 1)


CHANGES = [
    swap_rows,
    step,
    under_inference_mode,
    lambda m: m.weight.data.neg_(),
    lambda m: setattr(m.weight, "data", m.weight.data.T),
    lambda m: setattr(m, "bias", nn.Parameter(m.bias * 2)),
    lambda m: setattr(m, "bias", None),
    lambda m: m.register_buffer("scale", m.weight.detach().amax(0)),
    lambda m: m.add_module("adapter", copy.deepcopy(m)),
    lambda m: m.double(),
]


@each_tier
@each_device
@pytest.mark.parametrize("change", CHANGES)
def test_changes_during_use_are_written_back_even_after_an_exception(tier, device, change):
    plain = nn.Linear(4, 4, device=device)
    stages = interop.module_stages({"m": copy.deepcopy(plain)}, tier)
    for _ in range(2):
        change(plain)
        with pytest.raises(ZeroDivisionError), stages.use("m") as m:
            _ = change(m), 1 / 0
        assert {x.device.type for x in (*m.parameters(), *m.buffers())} == {"cpu"}
        with stages.use("m"):
            assert state(m) == state(plain)
            assert {x.device.type for x in m.state_dict().values()} == {device}


@each_device
def test_an_unchanged_stage_is_not_written_again(device, monkeypatch):
    net, x = video_net(device)
    stages = interop.module_stages({"m": net.eval()}, "disk")
    monkeypatch.setattr(Extent, "write", None)
    with torch.inference_mode(), stages.use("m"):
        net(x)
    with stages.use("m"):
        assert net(x).requires_grad


@each_device
@pytest.mark.parametrize("change", [lambda m: m.half(), lambda m: m.bias.data.fill_(7)])
def test_on_the_host_a_module_can_be_read_and_changed_between_uses(device, change):
    plain = nn.Linear(3, 3)
    m = copy.deepcopy(plain)
    stages = interop.module_stages({"m": m, "other": nn.ReLU()}, onload_device=device)
    with stages.use("other", prefetch="m"):
        jc.report(stages)  # waits for the prefetch
        change(m), change(plain)
        assert state(m) == state(plain)
    with stages.use("m"):
        assert state(m) == state(plain)


@each_tier
def test_a_module_that_is_not_staged_says_so(tier):
    net, x = video_net("cpu")
    count = sum(p.numel() for p in net.parameters())
    stages = interop.module_stages({"vae": net}, tier)
    calls = [lambda: net(x), lambda: net[0](x), lambda: net.forward(x), lambda: copy.deepcopy(net)]
    if tier == "disk":
        calls += [net.state_dict, net.half, lambda: torch.cat([x, net[0].bias])]
    for call in calls:
        with pytest.raises(RuntimeError, match=r"'vae' is not staged.* stages\.use\('vae'\)"):
            call()
    assert sum(p.numel() for p in net.eval().requires_grad_(False).parameters()) == count
    with stages.use("vae"):
        assert state(net) == state(video_net("cpu")[0])


@each_tier
@pytest.mark.parametrize(
    "bad", [torch.ones(1).expand(3), torch.ones(6)[::2], torch.ones(2, device="meta")], ids=str
)
def test_a_refusal_changes_nothing(tier, bad):
    first, second = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
    second[0].register_buffer("odd", bad)
    address = first.weight.data_ptr()
    with pytest.raises(ValueError, match=r"'0\.odd' of stage 'second' is"):
        interop.module_stages({"first": first, "second": second}, tier)
    assert first.weight.data_ptr() == address
    assert second(first(torch.ones(2))).shape == (2,)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_script_module_is_refused():
    scripted = torch.jit.script(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'weight' of stage 'm' is in a ScriptModule"):
        interop.module_stages({"m": scripted}, "disk")
    assert scripted(torch.ones(2)).shape == (2,)


@each_tier
def test_an_observer_s_statistics_can_grow(tier):
    observer = nn.Module()
    observer.register_buffer("eps", torch.ones(1))
    observer.register_buffer("low", torch.empty(0))
    stages = interop.module_stages({"m": observer}, tier)
    with stages.use("m"):
        observer.low.resize_(3).fill_(2)
    stages.close()
    assert observer.low.resize_(5)[:3].tolist() == [2, 2, 2]


def test_a_full_disk_leaves_every_module_whole(monkeypatch):
    modules = {"a": nn.Linear(2, 2, bias=False), "b": nn.Linear(9, 9, bias=False)}
    before, write = {name: state(m) for name, m in modules.items()}, Extent.write

    def write_little(extent, data, offset=0):
        if len(data) > 100:
            raise OSError("full")
        write(extent, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(Extent, "write", write_little)
        with pytest.raises(OSError, match="full"):
            interop.module_stages(modules, "disk")
    assert {name: state(m) for name, m in modules.items()} == before
    modules["a"](torch.ones(2))
    stages = interop.module_stages(modules, "disk")
    with monkeypatch.context() as patch:
        patch.setattr(Extent, "write", write_little)
        with pytest.raises(OSError, match="full"), stages.use("b") as b:
            nn.init.ones_(b.weight)
    for _ in range(2):
        with stages.use("b"):
            assert b.weight.sum() == 81


@each_tier
def test_staging_again_finds_the_values(tier):
    m = nn.Linear(2, 2)
    before = state(m)
    interop.module_stages({"m": m}, tier)
    gc.collect()
    with interop.module_stages({"m": m}, tier).use("m"):
        assert state(m) == before


@each_device
def test_checksums_see_every_small_change(device):
    generator = torch.Generator().manual_seed(0)
    buffer = torch.randint(256, ((8 << 20) + 11,), generator=generator).byte().to(device)
    before = checksums(buffer)
    assert torch.equal(checksums(buffer.clone()), before)
    for positions in [0], [7, 15], [(8 << 20) + 3], [len(buffer) - 1]:
        changed = buffer.clone()
        changed[positions] ^= 0x80
        assert not torch.equal(checksums(changed), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_tier
def test_gpu_memory_is_that_of_the_stages_in_use(tier):
    before, nbytes = torch.cuda.memory_allocated(), 256 << 20
    modules = {name: nn.Embedding(8192, 8192, device="cuda") for name in "abc"}
    sums = {name: m.weight.sum().item() for name, m in modules.items()}
    stages = interop.module_stages(modules, tier)
    assert torch.cuda.memory_allocated() - before < 1 << 20
    torch.cuda.reset_peak_memory_stats()
    for name, following in "ab", "bc", "ca":
        with torch.cuda.stream(torch.cuda.Stream()), stages.use(name, prefetch=following) as m:
            assert m.weight.sum().item() == sums[name]
    assert torch.cuda.max_memory_allocated() - before < 2.5 * nbytes
