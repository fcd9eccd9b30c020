import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import interop
import jaxcache as jc
from jaxcache.memory.files import File
from tests import llamas


def test_every_dtype_reads_as_torch_wrote_it(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    names += " float8_e4m3fn float8_e5m2"
    values = torch.arange(15.0).reshape(3, 5) * 1.5
    tensors = {name: values.to(getattr(torch, name), copy=True) for name in names.split()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "größe": values}
    save_file(tensors, tmp_path / "a file.safetensors", metadata={"format": "pt"})
    arrays = interop.read_checkpoint(tmp_path / "a file.safetensors")
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        assert (array.tier, f"torch.{array.dtype}") == ("disk", str(tensors[name].dtype))
        np.testing.assert_array_equal(np.asarray(array, float), tensors[name].double())
        np.testing.assert_array_equal(np.asarray(jc.onload(array), float), tensors[name].double())


def test_only_the_header_is_read(tiny, monkeypatch):
    read_into, counts = File.read_into, []
    monkeypatch.setattr(
        File, "read_into", lambda f, b, at: counts.append(len(b)) or read_into(f, b, at)
    )
    assert jc.report(interop.load_model(tiny[0]).params).disk_bytes > 1e6
    assert sum(counts) < 10_000


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "one.safetensors")
    save_file({"b": torch.full((2,), 5.0)}, tmp_path / "two.safetensors")
    save_file({"stray": torch.ones(2)}, tmp_path / "stray.safetensors")

    def with_index(**places):
        text = json.dumps(
            {"weight_map": {k: f"{v}.safetensors" for k, v in places.items()}}, indent=1
        )
        (tmp_path / "model.safetensors.index.json").write_text(text, "utf-8-sig", newline="\r\n")
        return tmp_path

    return with_index


def test_the_index_decides(sharded):
    folder = sharded(a="one", b="two")
    for source in folder, str(folder), folder / "model.safetensors.index.json":
        arrays = jc.onload(interop.read_checkpoint(source))
        assert {name: x.tolist() for name, x in arrays.items()} == {"a": [1, 1], "b": [5, 5]}


def test_the_last_save_is_read_whatever_transformers_left_of_the_one_before(tmp_path):
    for vocab_size, max_shard_size in (10, "300KB"), (20, "1GB"), (30, "300KB"):
        llamas.save_tiny(tmp_path, max_shard_size, vocab_size=vocab_size)
        assert interop.read_checkpoint(tmp_path)["lm_head.weight"].shape[0] == vocab_size


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("three", "lacks shards .* three.safetensors"),
        ("two", "puts 'a' in two.safetensors, which does not hold it"),
        ("../one", "outside its folder"),
        ("/one", "outside its folder"),
    ],
)
def test_a_faulty_index_is_named(sharded, shard, message):
    with pytest.raises((OSError, ValueError), match=message):
        interop.read_checkpoint(sharded(a=shard))


def test_faulty_files_are_named(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match=r"has neither model\.safetensors"):
        interop.read_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        interop.read_checkpoint(path)
    save_file({"a": torch.ones(100)}, path)
    for size in 300, 20, 0:
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
            interop.read_checkpoint(tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(ValueError, match="git-LFS pointer"):
        interop.read_checkpoint(tmp_path)
