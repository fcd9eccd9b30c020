import json
import os
import pty
import re
import subprocess
import sys
import termios

import pytest

import interop
import jaxcache as jc
from interop.cli.terminal import printable
from tests import llamas

# As on a machine where only the base package is installed.
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)
from interop.cli import main
main()
"""


def jaxcache(*args, **options):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, args)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.run(command, check=False, **streams | options)


@pytest.mark.parametrize("raw", [False, True])
def test_json_and_text_give_transformers_tokens(chatty, tiny, raw, cache_folder):
    texts, tokenizer = ["akw ét", "b"], interop.load_tokenizer(chatty)
    args = [
        "generate",
        chatty,
        "--max-new-tokens=9",
        *(f"--prompt={t}" for t in texts),
        *["--raw"] * raw,
    ]
    records = list(map(json.loads, jaxcache(*args, "--json").stdout.splitlines()))
    for text, record in zip(texts, records, strict=True):
        prompt = tokenizer.encode(text) if raw else tokenizer.chat(text)
        assert record["token_ids"] == llamas.greedy(tiny[1], prompt, 9)
        assert record["text"] == tokenizer.decode(record["token_ids"])
        assert min(record["prefill_seconds"], record["decode_tokens_per_second"]) > 0
    compiled = set((cache_folder / "xla").iterdir())
    printed = jaxcache(*args).stdout
    assert printed == printable("\n\n".join(r["text"] for r in records)) + "\n"
    assert compiled
    assert set((cache_folder / "xla").iterdir()) == compiled


@pytest.mark.hub
def test_the_readme_command():
    budgets = "--device-memory", "192MiB", "--host-memory", "0"
    done = jaxcache("generate", llamas.SMOLLM, "--prompt", "Why is the sky blue?", *budgets)
    assert (done.returncode, done.stderr) == (0, "")
    assert "scatter" in done.stdout


def test_a_terminal_gets_progress_bars(chatty):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    jaxcache("generate", chatty, "--prompt=a", "--max-new-tokens=1", stderr=terminal)
    shown = os.read(screen, 1 << 16).decode(errors="replace")
    os.close(screen), os.close(terminal)
    assert "Compiling: 100%" in shown
    assert "Loading: 100%" in shown


def test_plan_needs_only_the_config(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "torch_dtype": "float16"}')
    table = jaxcache("plan", tmp_path, "--device-memory=4GiB", "--host-memory=6GiB").stdout
    row = re.search(r"all weights +(\S+) GiB +(\S+) GiB +(\S+) GiB", table)
    device, host, disk = map(float, row.groups())
    assert 3 < device < 4
    assert 5.8 < host <= 6
    assert device + host + disk == pytest.approx(6_738_415_616 * 2 / 2**30, abs=0.3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["./nowhere"], "nowhere"),
        (["no such/model/name"], "neither a folder nor a model"),
        (["FOLDER", "--device-memory=lots"], "'lots' is not a size"),
        (["FOLDER", "--device-memory=1KB"], r"needs \S+ KiB of device memory"),
        (["FOLDER", "--temperature=-1"], "temperature"),
        (["OTHER"], r"model_type '\\x1b\[31mbert'"),
    ],
)
def test_a_fault_is_one_line(chatty, tmp_path, args, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "\x1b[31mbert"}))
    folders = {"FOLDER": chatty, "OTHER": tmp_path}
    done = jaxcache("generate", "--prompt=a", *(folders.get(arg, arg) for arg in args))
    assert done.returncode != 0
    assert done.stdout == ""
    assert re.fullmatch(f"jaxcache: .*{message}.*\n", done.stderr)


@pytest.mark.parametrize("options", [["--cache=paged"], ["--cache=growing", "--num-beams=2"]])
def test_a_kind_of_cache_and_beams(chatty, options):
    args = "generate", chatty, "--raw", "--json", "--prompt=akw", "--max-new-tokens=5", *options
    prompt, beams = interop.load_tokenizer(chatty).encode("akw"), len(options)
    want = jc.generate(interop.load_model(chatty), [prompt], 5, num_beams=beams)[0]
    assert json.loads(jaxcache(*args).stdout)["token_ids"] == want
