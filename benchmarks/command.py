"""The command as users run it: the time to its first token, and the memory that a budget saves."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measure import MODEL, Result
from interop.models import abstract_model
from jaxcache.generation.generate import plan_generation

PROMPT = "Why is the sky blue?"
OURS = [str(Path(sys.executable).with_name("jaxcache")), "generate", MODEL, "--prompt", PROMPT]
BUDGET = ["--device-memory", "192MiB", "--host-memory", "0"]

THEIRS = """
import sys, tempfile
from transformers import AutoModelForCausalLM, AutoTokenizer
name, prompt, *budget = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    limits = dict(device_map="auto", max_memory={"cpu": "192MiB"}, offload_folder=folder)
    model = AutoModelForCausalLM.from_pretrained(name, **limits if budget else {})
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


class Observed(NamedTuple):
    seconds: float  # to the first output
    resident_bytes: int  # the most seen from then on


def run() -> Iterator[Result]:
    seen = {}
    for label, budget in ("no budget", []), ("192MiB", BUDGET):
        commands = [*OURS, *budget], [sys.executable, "-c", THEIRS, MODEL, PROMPT, *budget]
        rounds = [[observe(command) for command in commands] for _ in range(4)][1:]
        ours, theirs = zip(*rounds, strict=True)
        own, other = (statistics.median(o.seconds for o in side) for side in (ours, theirs))
        work = f"Command start to first token, {label}"
        yield Result(work, f"{own:.1f} s", f"{other:.1f} s (transformers)", other / own, 1)
        seen[label] = statistics.median(o.resident_bytes for o in ours)

    request = {"batch": 1, "prompt_tokens": 36, "max_new_tokens": 256}
    layout = plan_generation(
        abstract_model(MODEL), **request, device_memory="192MiB", host_memory=0
    )
    saved, on_disk = seen["no budget"] - seen["192MiB"], layout.plan.disk_bytes
    sizes = f"{saved / 1e6:.0f} MB saved", f"{on_disk / 1e6:.0f} MB (left on disk)"
    yield Result("Resident memory while decoding, 192MiB", *sizes, saved / on_disk, 0.7)


def observe(command: list[str]) -> Observed:
    started = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        os.read(process.stdout.fileno(), 1)
        seconds, samples = time.perf_counter() - started, [process.memory_info().rss]
        while os.read(process.stdout.fileno(), 4096):
            samples.append(process.memory_info().rss)
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed with status {process.returncode}")
    return Observed(seconds, max(samples))
