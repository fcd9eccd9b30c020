"""Timing in turns, and the rows of the result table."""

import ctypes
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxcache as jc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Result(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: float  # above 1, jaxcache is ahead
    goal: float | None = None

    def __str__(self) -> str:
        form = "{:.0%}" if self.goal and self.goal < 1 else "{:.2f}×"
        goal = form.format(self.goal) if self.goal else ""
        if self.goal and self.ratio < self.goal:
            goal += " (missed)"
        return f"| {self.work} | {self.ours} | {self.peer} | {form.format(self.ratio)} | {goal} |"


class Times(NamedTuple):
    prefill: float  # seconds from the call to the first token
    decode: float  # seconds per later token

    @classmethod
    def of(cls, started: float, arrivals: list[float]) -> "Times":
        gaps = [b - a for a, b in itertools.pairwise(arrivals)]
        return cls(arrivals[0] - started, statistics.median(gaps))


def in_turns(rounds: int, **contenders: Callable[[], Times]) -> dict[str, Times]:
    """Median times after one round of warming up. Taking turns spreads a machine's moods evenly."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            time.sleep(0.3)  # for the other's threads to stop spinning
            runs[name].append(contender())
    return {name: Times(*np.median(times[1:], axis=0)) for name, times in runs.items()}


def race(
    rounds: int,
    wait: Callable[[object], object] = id,
    prepare: Callable[[], object] = int,
    **contenders: Callable[[], object],
) -> list[float]:
    """Each contender's median seconds, until `wait` has its result, after a round of warming up."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            prepare()
            started = time.perf_counter()
            wait(result := contender())
            runs[name].append(time.perf_counter() - started)
            del result
    return [statistics.median(times[1:]) for times in runs.values()]


def fresh_memory() -> None:
    """Loading runs once, into memory that is new to the process. Only a loop reuses it."""
    ctypes.CDLL(None).malloc_trim(0)
    # A hypervisor takes back free pages, and is slow to return them. These it has just given.
    np.ones(3 << 30, np.uint8)


def random_prompts(batch: int, tokens: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(3, 32_000, (batch, tokens)).tolist()


def time_jaxcache(model: jc.Model, prompts: list[list[int]], tokens: int, **budgets) -> Times:
    arrivals = []

    def on_token(row: int, token: int) -> None:
        if row == 0:
            arrivals.append(time.perf_counter())

    started = time.perf_counter()
    jc.generate(model, prompts, tokens, eos_token_ids=(), on_token=on_token, **budgets)
    return Times.of(started, arrivals)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{int(seconds < 0.1) + int(seconds < 0.002)}f} ms"
