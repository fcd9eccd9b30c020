"""The options that commands share."""

import argparse

from interop.configs.checkpoint import DTYPES
from jaxcache import kv
from jaxcache.memory.sizes import parse_size

CACHES = {
    "full": kv.Full(),
    "growing": kv.Growing(),
    "paged": kv.Paged(),
    **{f"int{bits}": kv.Quantized(bits=bits) for bits in (8, 4)},
    **{f"paged-int{bits}": kv.Quantized(kv.Paged(), bits) for bits in (8, 4)},
}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a Hugging Face Hub name")
    parser.add_argument(
        "--device-memory",
        type=size,
        metavar="SIZE",
        help="the most to hold on the device, such as 8GiB (default: what is free)",
    )
    parser.add_argument(
        "--host-memory",
        type=size,
        metavar="SIZE",
        help="the most weights to hold in RAM; the rest stay on disk (default: most of it)",
    )
    parser.add_argument(
        "--cache", choices=CACHES, help="the kind of KV cache (default: the model's own)"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="(default: the model's)")
    parser.add_argument(
        "--max-new-tokens", type=count, default=256, metavar="N", help="(default: %(default)s)"
    )


def add_checkpoint_options(parser: argparse.ArgumentParser, name: str) -> None:
    add = parser.add_argument
    add("checkpoint", metavar=name, help="a file, a folder, or a Hugging Face Hub name")
    add("--revision", metavar="NAME", help="a branch, tag or commit on the Hub")
    add("--entry", metavar="KEY", help="the part of a training checkpoint, or '' for all of it")


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
