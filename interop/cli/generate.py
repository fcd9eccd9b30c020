"""Answer prompts with a language model."""

import argparse
import gc
import json
import sys
import time

import jax
from tokenizers.decoders import DecodeStream

import jaxcache as jc
from interop.cli.options import CACHES, add_model_options, count
from interop.cli.terminal import printable
from interop.models import load_model
from interop.source import Source
from interop.tokenizer import Tokenizer, load_tokenizer
from jaxcache.memory.spill import cache_directory


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for a batch")
    add_model_options(parser)
    add(
        "--temperature",
        type=float,
        default=0,
        metavar="T",
        help="(default: 0, the likeliest token)",
    )
    add("--top-k", type=count, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that sum to P")
    add("--num-beams", type=count, default=1, metavar="N", help="search N texts at once")
    add("--seed", type=int, default=0, metavar="N", help="(default: %(default)s)")
    add("--raw", action="store_true", help="skip the chat template")
    add("--json", action="store_true", help="print one JSON object per prompt, with timings")


def run(args: argparse.Namespace) -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_directory() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Starting up makes many objects and frees few: searching them for garbage took a second.
    gc.disable()
    for text in args.prompt:
        text.encode()  # Bytes that are not UTF-8 raise here, with their place in the prompt.
    source = Source.of(args.model)
    model, tokenizer = load_model(source, args.dtype), load_tokenizer(source)
    encode = tokenizer.encode if args.raw or tokenizer.template is None else tokenizer.chat
    prompts = [encode(text) for text in args.prompt]

    listener = _Listener(tokenizer, len(prompts), echo=not args.json)
    answers = jc.generate(
        model,
        prompts,
        args.max_new_tokens,
        device_memory=args.device_memory,
        host_memory=args.host_memory,
        cache=CACHES.get(args.cache),
        num_beams=args.num_beams,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        on_token=listener.on_token,
        on_ready=listener.on_ready,
        progress=sys.stderr.isatty(),
    )

    texts = [tokenizer.decode(ids) for ids in answers]
    if not args.json:
        print(printable("\n\n".join(texts)[listener.echoed :]))
        return
    for prompt, ids, text, times in zip(args.prompt, answers, texts, listener.times, strict=True):
        record = {
            "prompt": prompt,
            "text": text,
            "token_ids": ids,
            "prefill_seconds": times[0] - listener.started,
            "decode_tokens_per_second": (len(ids) - 1) / (times[-1] - times[0])
            if ids[1:] and args.num_beams == 1
            else None,
        }
        print(json.dumps(record))


class _Listener:
    """Times every token, and can `echo` the first prompt's answer as it comes."""

    def __init__(self, tokenizer: Tokenizer, rows: int, *, echo: bool) -> None:
        self.started = 0.0
        self.times: list[list[float]] = [[] for _ in range(rows)]
        self.echoed = 0  # characters
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True) if echo else None

    def on_ready(self) -> None:
        gc.freeze()
        gc.enable()
        self.started = time.perf_counter()

    def on_token(self, row: int, token: int) -> None:
        self.times[row].append(time.perf_counter())
        if (
            row == 0
            and self._stream
            and (text := self._stream.step(self._tokenizer.backend, token))
        ):
            print(printable(text), end="", flush=True)
            self.echoed += len(text)
