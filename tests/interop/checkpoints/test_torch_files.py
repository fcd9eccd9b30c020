import argparse
import collections
import json
import os
import random
import warnings
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import interop
from interop.checkpoints import limits
from jaxcache.memory.files import File

forms = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(path, value, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_same(arrays, tensors):
    assert list(arrays) == list(tensors)
    for name, array in arrays.items():
        assert f"torch.{array.dtype}" == str(tensors[name].dtype)
        want = tensors[name].detach().to(torch.complex128).resolve_conj().resolve_neg()
        np.testing.assert_array_equal(np.asarray(array, complex), want.numpy(), strict=True)


@forms
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_values_strides_and_ties(tmp_path, zipped, protocol):
    base, z = torch.arange(120.0).reshape(2, 3, 4, 5), torch.randn(3, dtype=torch.complex64)
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex128"
    names += " float8_e4m3fn float8_e5m2 uint16" * zipped
    tensors = collections.OrderedDict({x: base.to(getattr(torch, x)) for x in names.split()})
    tagged, tagged_parameter = torch.ones(2), torch.nn.Parameter(torch.ones(3))
    tagged.note = tagged_parameter.note = "x"
    strided = {
        "base": base,
        "last": base.contiguous(memory_format=torch.channels_last),
        "turned": base[1, 2].T,
        "gaps": base[:, ::2, 1:],
        "expanded": base[0, 0, 0].expand(3, 5),
    }
    tensors |= strided | {"tied": base.detach(), "größe 1": torch.nn.Parameter(torch.ones(2))}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "tagged": tagged}
    tensors |= {
        "tagged parameter": tagged_parameter,
        "conj": z.conj(),
        "neg": z.clone().conj().imag,
    }
    path = save(tmp_path / "a é.ckpt", tensors, zipped, pickle_protocol=protocol)
    assert_same(arrays := interop.read_checkpoint(path), tensors)
    assert arrays["tied"] is arrays["base"]
    for name, tensor in strided.items():
        assert arrays[name].strides == tuple(4 * stride for stride in tensor.stride())


@forms
def test_only_headers_are_read(tmp_path, zipped, monkeypatch):
    path = save(
        tmp_path / "model.pth", {"a": torch.ones(1 << 20), "b": torch.ones(1 << 20)}, zipped
    )
    read_into, counts = File.read_into, []
    monkeypatch.setattr(
        File, "read_into", lambda f, b, at: counts.append(len(b)) or read_into(f, b, at)
    )
    assert len(interop.read_checkpoint(path)) == 2
    assert sum(counts) < 1000


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@forms
@pytest.mark.parametrize("entry", ["state_dict", "model"])
def test_a_training_checkpoint_gives_its_weights_and_runs_nothing(tmp_path, zipped, entry):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    config = argparse.Namespace(rate=np.float64(0.1), sizes=np.arange(3), tags={1, 2})
    config.itself = config
    state = {"config": config, "trap": Trap(tmp_path / "ran"), entry: model.state_dict()}
    path = save(tmp_path / "last.ckpt", state | {"optimizer": optimizer.state_dict()}, zipped)
    assert_same(interop.read_checkpoint(path), model.state_dict())
    assert_same(interop.read_checkpoint(tmp_path), model.state_dict())
    assert "state.0.exp_avg" in interop.read_checkpoint(path, entry="optimizer")
    assert {f"{entry}.0.bias", "optimizer.state.1.step"} < set(
        interop.read_checkpoint(path, entry="")
    )
    with pytest.raises(ValueError, match=r"no entry 'ema', only 'config', 'trap'"):
        interop.read_checkpoint(path, entry="ema")
    assert not (tmp_path / "ran").exists()


def quantized():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), r"pickled torch\.nn\.modules\.linear\.Linear .*state_dict"),
        (lambda: {"model": torch.nn.ReLU(), "ema": torch.nn.Linear(2, 2)}, "ema is a pickled"),
        (lambda: {"w": torch.eye(2).to_sparse()}, r"'w' is not a plain tensor \(sparse"),
        (lambda: {"w": torch.ones(2, device="meta")}, r"'w' is not a plain tensor \(meta"),
        (lambda: {"w": quantized()}, r"'w' is not a plain tensor \(quantized"),
        (lambda: {k: {"w": torch.ones(1)} for k in ("model", "state_dict")}, "give the entry"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, r"two tensors named 'a\.b'"),
        (lambda: {"epoch": 3}, "holds no tensors"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, make, message):
    with warnings.catch_warnings(action="ignore"):
        path = save(tmp_path / "x.pt", make())
    with pytest.raises(ValueError, match=rf"x\.pt cannot be read: .*{message}"):
        interop.read_checkpoint(path)


def rezipped(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in members.items():
            new.writestr(name, data)
    return path


def test_a_tensor_that_was_saved_from_an_xla_device(tmp_path):
    class OnXla:
        def __reduce__(self):  # as `Tensor._reduce_ex_internal` has it
            args = torch.arange(3.0), torch.float32, "xla:0", False
            return torch._utils._rebuild_device_tensor_from_cpu_tensor, args

    torch.save({"w": OnXla()}, tmp_path / "model.pt")
    assert interop.read_checkpoint(tmp_path / "model.pt")["w"].read().tolist() == [0, 1, 2]


def test_unusual_archives(tmp_path):
    tensors, path = {"w": torch.arange(50.0)}, tmp_path / "x.bin"
    assert_same(interop.read_checkpoint(rezipped(save(path, tensors))), tensors)
    changes = {
        "compressed": {"compression": zipfile.ZIP_DEFLATED},
        "big-endian": {"change": lambda name, x: b"big" if name.endswith("order") else x},
        "'w' reaches past the end": {"change": lambda name, x: x[:40] if "data/" in name else x},
    }
    for message, how in changes.items():
        with pytest.raises(ValueError, match=message):
            interop.read_checkpoint(rezipped(save(path, tensors), **how))
    np.savez(tmp_path / "x.npz", a=np.ones(2))
    with pytest.raises(ValueError, match=r"zip archive that torch\.save did not write"):
        interop.read_checkpoint(tmp_path / "x.npz")


@forms
def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    path = save(tmp_path / "cut.pt", {"a": torch.ones(9), "b": torch.ones(9)}, zipped)
    for size in range(path.stat().st_size - 1, -1, -7):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"cut\.pt"):
            interop.read_checkpoint(path)


@pytest.mark.parametrize("form", ["zip", "pickle", "legacy", "safetensors"])
def test_damaged_files_read_or_raise_a_value_error(tmp_path, form):
    rng, path = random.Random(0), tmp_path / "fuzzed"
    tensors = {"a": torch.ones(3, 2).T, "b": torch.nn.Parameter(torch.ones(2)), "c": torch.ones(1)}
    value = {"model": tensors, "args": argparse.Namespace(a=[1, (2.0, None)], b={3})}
    if form == "safetensors":
        save_file({name: x.contiguous() for name, x in tensors.items()}, path)
    else:
        save(path, value, form != "legacy")
    clean, refused = path.read_bytes(), 0

    def damaged(data):
        data = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at, start = rng.randrange(len(data)), rng.randrange(len(data))
            new = rng.choice([rng.randbytes(1), data[start : start + rng.randrange(9)]])
            data[at : at + rng.choice([len(new), len(new), 0])] = new
        return bytes(data)

    for _ in range(1500):
        path.write_bytes(clean if form == "pickle" else damaged(clean))
        if form == "pickle":
            rezipped(path, lambda name, data: damaged(data) if name.endswith(".pkl") else data)
        try:
            arrays = interop.read_checkpoint(path)
        except ValueError as error:
            refused += "fuzzed" in str(error) or pytest.fail(f"{error} does not name the file")
        else:
            assert all(x.read().shape == x.shape for x in arrays.values() if x.size < 1e6)
    assert 300 < refused < 1500


def test_pickles_made_to_exhaust_a_reader(tmp_path):
    doubled, deep = [torch.ones(1)], {"w": torch.ones(1)}
    for _ in range(30):
        doubled = [doubled, doubled]
    for _ in range(40):
        deep = {"a": deep}
    values = {"over 500,000 tensors": doubled, "nested more than": deep}
    values["name is over"] = {"x" * 2000: torch.ones(1)}
    for message, value in values.items():
        with pytest.raises(ValueError, match=message):
            interop.read_checkpoint(save(tmp_path / "x.pt", value))
    pickles = [
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # a key that overflows the stack when hashed
        b"\x80\x02}r\xff\xff\xff\x7f.",  # a memo of two billion entries
        b"\x80\x05\x96" + (1 << 40).to_bytes(8, "little") + b".",  # a terabyte of bytes
    ]
    for data in pickles:
        path = save(tmp_path / "x.pt", {})
        rezipped(path, lambda name, old, data=data: data if name.endswith(".pkl") else old)
        with pytest.raises(ValueError, match=r"no tensors|header of over"):
            interop.read_checkpoint(path)


def test_the_limits(tmp_path, monkeypatch):
    tensors = {f"t{i}": torch.ones(1) for i in range(9)}
    save_file(tensors, tmp_path / "a.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "a.safetensors")}
    (tmp_path / "a.index.json").write_text(json.dumps(index))
    paths = save(tmp_path / "a.pt", tensors), save(tmp_path / "b.pt", tensors, False)
    for limit, message in ("MAX_TENSORS", "over 8 tensors"), ("MAX_HEADER_BYTES", "over 8 bytes"):
        with monkeypatch.context() as patch:
            patch.setattr(limits, limit, 8)
            for path in (*paths, tmp_path / "a.safetensors", tmp_path / "a.index.json"):
                with pytest.raises(ValueError, match=rf"{path.name}.* {message}"):
                    interop.read_checkpoint(path)


def test_shards_from_torch_through_a_link(tmp_path):
    (folder := tmp_path / "modèle 1").mkdir()
    tensors = {"a": torch.ones(2), "b": torch.zeros(3)}
    save(folder / "one.bin", {"a": tensors["a"]})
    (folder / "two.bin").symlink_to(save(tmp_path / "blob", {"b": tensors["b"]}, zipped=False))
    index = json.dumps({"weight_map": {"a": "one.bin", "b": "two.bin"}, "metadata": {}}, indent=1)
    (folder / "pytorch_model.bin.index.json").write_text(index, "utf-8-sig", newline="\r\n")
    (tmp_path / "link").symlink_to(folder)
    assert_same(interop.read_checkpoint(tmp_path / "link"), tensors)
    (folder / "pytorch_model.bin.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"give the path of one of one\.bin, two\.bin"):
        interop.read_checkpoint(folder)
    with pytest.raises(FileNotFoundError, match=r"runs/best\.pt does not exist"):
        interop.read_checkpoint("runs/best.pt")
