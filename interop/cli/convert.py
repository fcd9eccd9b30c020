"""Write a checkpoint as sharded safetensors or for Orbax, in little memory."""

import argparse
import sys

from interop.checkpoints.reading import open_checkpoint
from interop.checkpoints.writing import write_checkpoint, write_orbax
from interop.cli.options import add_checkpoint_options, size
from interop.cli.terminal import one_line
from interop.configs.checkpoint import DTYPES


def add_options(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_options(parser, "SOURCE")
    add = parser.add_argument
    add("target", metavar="TARGET", help="a folder, or one file that ends in .safetensors")
    add("--format", choices=("safetensors", "orbax"), default="safetensors")
    add("--dtype", choices=DTYPES, help="cast the floating-point tensors")
    add("--max-shard-size", type=size, default="5GB", metavar="SIZE", help="(default: 5GB)")
    add("--overwrite", action="store_true", help="replace a checkpoint that is at TARGET")


def run(args: argparse.Namespace) -> None:
    arrays, source, left_out = open_checkpoint(args.checkpoint, args.revision, args.entry)
    options = {"dtype": args.dtype, "overwrite": args.overwrite, "progress": sys.stderr.isatty()}
    if args.format == "orbax":
        write_orbax(args.target, arrays, **options)
    else:
        has_config = (source.folder / "config.json").exists()
        like = source if has_config and not args.target.endswith(".safetensors") else None
        write_checkpoint(args.target, arrays, like, max_shard_size=args.max_shard_size, **options)
    print(one_line(f"Wrote {args.target}"))
    if left_out:
        print(one_line(f"Left out (see --entry): {', '.join(left_out)}"))
