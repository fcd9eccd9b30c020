import json
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

from interop.cli import main
from tests import llamas


def run(capsys, *args):
    main(list(map(str, args)))
    return re.sub(r"(?<=\S) +", " ", capsys.readouterr().out)


def test_inspect(tmp_path, capsys):
    table, kernel = torch.ones(8, 4), torch.ones(2, 3, 2, 2)
    weights = {f"layers.{i}.{key}": torch.ones(4).half() for i in range(12) for key in "ab"}
    weights |= {"embed.weight": table, "head.weight": table, "part": table[2:4]}
    weights |= {"last": kernel.contiguous(memory_format=torch.channels_last)}
    weights |= {"turned": torch.ones(2, 3).T, "bad\n\x1b[2J": torch.ones(1).expand(5)}
    weights["mean"] = torch.ones(2).numpy()
    torch.save({"model": weights, "optimizer": {"m": torch.ones(1)}}, tmp_path / "x.pt")
    assert run(capsys, "inspect", tmp_path / "x.pt").splitlines() == [
        "layers 192 B",
        "  0-11 16 B each of 12",
        "    a float16[4] 8 B",
        "    b float16[4] 8 B",
        "embed.weight float32[8, 4] 128 B",
        "head.weight float32[8, 4] tied to embed.weight",
        "part float32[2, 4] 32 B overlaps embed.weight",
        "last float32[2, 3, 2, 2] 96 B channels last, strides [12, 1, 6, 3]",
        "turned float32[3, 2] 24 B transposed, strides [1, 3]",
        r"bad\n\x1b[2J float32[5] 20 B expanded, strides [0]",
        "",
        "Tensors: 29, under 30 names; 492 B",
        "  float32: 75 values, 300 B",
        "  float16: 96 values, 192 B",
        "Not shown (see --entry): optimizer, mean (NumPy's)",
    ]
    assert "  11 16 B" in run(capsys, "inspect", tmp_path / "x.pt", "--all").splitlines()


def test_convert_casts_shards_and_keeps_the_config(tmp_path, tiny, capsys):
    tiny[1].config.save_pretrained(old := tmp_path / "old")
    torch.save(tiny[1].state_dict(), old / "pytorch_model.bin")
    args = "convert", old, tmp_path / "new", "--dtype=bfloat16", "--max-shard-size=200kB"
    run(capsys, *args)
    assert len(list((tmp_path / "new").glob("*.safetensors"))) > 2
    assert json.loads((tmp_path / "new" / "config.json").read_text())["dtype"] == "bfloat16"
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new").state_dict()
    assert all(torch.equal(back[k], x.bfloat16()) for k, x in tiny[1].state_dict().items())
    with pytest.raises(SystemExit):
        run(capsys, *args)
    assert "already exists" in capsys.readouterr().err
    run(capsys, *args, "--overwrite")
    run(capsys, "convert", old, tmp_path / "orbax", "--format=orbax")
    assert (tmp_path / "orbax" / "_CHECKPOINT_METADATA").exists()


@pytest.mark.hub
def test_inspect_takes_a_hub_name(capsys):
    assert "0-29 " in run(capsys, "inspect", llamas.SMOLLM)


def test_convert_needs_neither_torch_nor_the_models_size_in_memory(tmp_path):
    tensors = {f"w{i}": torch.full((1 << 11, 1 << 11), float(i)).T for i in range(32)}
    torch.save(tensors, tmp_path / "big.pt")
    code = """
import re, sys
sys.modules.update(torch=None)
from interop.cli import main
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
main()
print(peak() - before)
"""
    command = [
        sys.executable,
        "-c",
        code,
        "convert",
        tmp_path / "big.pt",
        tmp_path / "x.safetensors",
    ]
    assert int(subprocess.check_output(command).split()[-1]) << 10 < 128 << 20
    with safetensors.safe_open(tmp_path / "x.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("w31"), tensors["w31"])
