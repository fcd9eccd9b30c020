import fcntl
import json
import os
import resource
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import transformers

import interop
import jaxcache as jc
from interop.checkpoints.writing import write_orbax
from tests import llamas


def load_all(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: x for file in files for k, x in safetensors.torch.load_file(file).items()}


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("shard", ["1GB", 100])
def test_arrays_of_every_kind_are_read_back_by_the_library(tmp_path, shard):
    base = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    arrays = {
        "odd": np.ones(3, np.int8),
        "turned": base.T,
        "reversed": base[::-1],
        "big-endian": base.astype(">f4"),
        "wide": np.array([2**40]),
        "scalar": np.float32(2),
        "empty": np.ones((0, 2), np.float32),
        "jax": jnp.asarray(base, jnp.bfloat16),
        "sharded": jax.device_put(base, jax.NamedSharding(mesh, jax.P("x"))),
        "host": jc.offload(jnp.asarray(base + 1)),
        "disk": jc.offload(jnp.asarray(base + 2), "disk"),
        'é "q"\n': torch.nn.Parameter(torch.tensor(base).permute(2, 0, 1)),
    }
    interop.write_checkpoint(folder := tmp_path / "a b" / "é", arrays, max_shard_size=shard)
    assert (folder / "model.safetensors.index.json").exists() == (shard == 100)
    back = load_all(folder)
    assert back.keys() == arrays.keys()
    for name, array in arrays.items():
        want = np.asarray(array.detach() if torch.is_tensor(array) else array)
        assert str(back[name].dtype) == f"torch.{want.dtype.name}"
        np.testing.assert_array_equal(back[name].double(), want.astype(float))
    assert interop.read_checkpoint(folder).keys() == arrays.keys()


@pytest.mark.parametrize("shard", ["1GB", 10])
def test_a_tied_array_is_written_once_and_is_tied_again(tmp_path, shard):
    table = torch.randn(5, 2)
    arrays = {"lm_head.weight": table, "other": torch.ones(4), "wte.weight": table.detach()}
    interop.write_checkpoint(tmp_path, arrays, max_shard_size=shard)
    assert load_all(tmp_path).keys() == {"other", "wte.weight"}
    back = interop.read_checkpoint(tmp_path)
    assert back["lm_head.weight"] is back["wte.weight"]


@pytest.mark.parametrize("tied", [False, True])
def test_a_tuned_model_loads_in_transformers(tmp_path, tied):
    llamas.save_tiny(tmp_path / "old", tie_word_embeddings=tied, dtype="float32")
    config = tmp_path / "old" / "config.json"
    text = json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}, indent=1)
    config.write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "old" / "merges.txt").write_text("a b")
    model = interop.load_model(tmp_path / "old", "float32")
    tuned = jc.Model(jax.tree.map(lambda x: x * 1.01, jc.onload(model.params)), model.step, None)
    weights = interop.state_dict(tuned)
    interop.write_checkpoint(tmp_path / "new", weights, tmp_path / "old", max_shard_size="300kB")
    back, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "new", output_loading_info=True
    )
    assert not any(info.values())
    logits, _ = tuned.step(tuned.params, None, jnp.array([[5, 6, 7]]), jnp.arange(3)[None])
    np.testing.assert_allclose(logits[0], llamas.logits(back, [5, 6, 7]), atol=1e-4)
    assert (tmp_path / "new" / "merges.txt").read_text() == "a b"


def test_only_a_checkpoint_is_replaced_and_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    interop.write_checkpoint(tmp_path, {"a": np.ones(9), "b": np.ones(9)}, max_shard_size=1)
    with pytest.raises(FileExistsError, match="already exists"):
        interop.write_checkpoint(tmp_path, {"c": np.ones(1)})
    # In place, from the very files that are replaced.
    interop.write_checkpoint(
        tmp_path, interop.read_checkpoint(tmp_path), dtype="float16", overwrite=True
    )
    assert listing(tmp_path) == ["model.safetensors", "notes.txt"]
    assert [x.dtype for x in load_all(tmp_path).values()] == [torch.float16] * 2
    with pytest.raises(FileExistsError, match="already exists"):
        interop.write_checkpoint(tmp_path / "model.safetensors", {"c": np.ones(1)})
    with pytest.raises(NotADirectoryError):
        interop.write_checkpoint(tmp_path / "notes.txt", {"c": np.ones(1)}, overwrite=True)
    with pytest.raises(FileExistsError, match="is no Orbax checkpoint"):
        write_orbax(tmp_path, {"c": np.ones(1)}, overwrite=True)
    assert listing(tmp_path) == ["model.safetensors", "notes.txt"]


def test_a_config_of_ones_own_is_not_replaced_unasked(tmp_path, tiny):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match=r"config\.json"):
        interop.write_checkpoint(tmp_path, {"a": np.ones(1)}, like=tiny[1])
    assert listing(tmp_path) == ["config.json"]


@pytest.mark.parametrize("write", [interop.write_checkpoint, write_orbax])
def test_a_failure_leaves_the_old_checkpoint_and_nothing_else(tmp_path, write):
    write(target := tmp_path / "model", {"a": np.ones(2)})
    before = listing(tmp_path)
    with pytest.raises(OverflowError, match="'b' holds"):
        write(target, {"b": np.full(2, 1e9)}, dtype="float16", overwrite=True)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]))
    try:
        for path in target, tmp_path / "other":
            with pytest.raises(OSError, match="no room to write"):
                write(path, {"b": np.random.default_rng(0).random(1 << 20)}, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert listing(tmp_path) == before


def test_a_kill_leaves_no_target_and_the_next_write_tidies_up(tmp_path):
    code = """
import os, signal, sys, numpy, interop
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
interop.write_checkpoint(sys.argv[1], {"a": numpy.ones(9), "b": numpy.ones(9)}, max_shard_size=1)
"""
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "model"], check=False)
    assert killed.returncode == -signal.SIGKILL
    (partial,) = tmp_path.iterdir()
    assert partial.name.endswith(".partial")

    fcntl.flock(descriptor := os.open(partial, os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(FileExistsError, match="another process is writing"):
        interop.write_checkpoint(tmp_path / "model", {"a": np.ones(1)})
    os.close(descriptor)
    interop.write_checkpoint(tmp_path / "model", {"a": np.ones(1)})
    assert listing(tmp_path) == ["model", "model/model.safetensors"]


def test_orbax_reads_what_is_written_for_it(tmp_path):
    arrays = {"a.b": np.arange(6.0).reshape(2, 3).T / 7, "a": np.array([2**40]), "c/d": np.bool_(1)}
    write_orbax(tmp_path / "model", {"old": np.ones(1)})
    write_orbax(tmp_path / "model", arrays, overwrite=True)
    args = {name: ocp.RestoreArgs(np.ndarray) for name in arrays}
    back = ocp.PyTreeCheckpointer().restore(tmp_path / "model", restore_args=args)
    assert back.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(back[name], array, strict=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": {"b": np.ones(1)}}, "'a' is a dict"),
        ({1: np.ones(1)}, "1 is not a string"),
        ({"a": np.ones(1, complex)}, "cannot hold 'a'"),
        ({"a": torch.ones(1, device="meta")}, "'a' is a meta tensor"),
        (torch.nn.ReLU(), "see interop.state_dict"),
    ],
)
def test_what_is_no_checkpoint_is_refused(tmp_path, arrays, message):
    with pytest.raises((TypeError, ValueError), match=message):
        interop.write_checkpoint(tmp_path / "model", arrays)
    assert not listing(tmp_path)


def test_a_tie_that_the_config_would_not_restore_is_written_out(tmp_path, tiny):
    state = tiny[1].state_dict()
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    interop.write_checkpoint(tmp_path, state, like=tiny[0] / "model.safetensors")
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(back.lm_head.weight, state["lm_head.weight"])
    with pytest.raises(NotADirectoryError, match="names a file"):
        interop.write_checkpoint(tmp_path / "model.pt", state)


@pytest.mark.parametrize("family", ["Albert", "Bert", "Electra", "Roberta", "DistilBert"])
def test_the_ties_that_transformers_leaves_out_are_known(tmp_path, family):
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    config = getattr(transformers, f"{family}Config")(**sizes)
    (model := transformers.AutoModelForMaskedLM.from_config(config)).save_pretrained(tmp_path)
    state = model.state_dict()
    filled = interop.load_into({name: np.empty_like(x) for name, x in state.items()}, tmp_path)
    assert all(np.array_equal(filled[name], x) for name, x in state.items())
