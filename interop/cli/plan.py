"""Show where each part of a model would lie, from its config alone."""

import argparse
import re
from collections import Counter, defaultdict

import jax

from interop.cli.options import CACHES, add_model_options, count
from interop.models import abstract_model
from jaxcache.generation.generate import plan_generation
from jaxcache.memory.sizes import format_size
from jaxcache.memory.tiers import TIERS, shard_bytes


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    for name, default in ("--prompt-tokens", 64), ("--batch", 1):
        parser.add_argument(
            name, type=count, default=default, metavar="N", help=f"(default: {default})"
        )


def run(args: argparse.Namespace) -> None:
    model = abstract_model(args.model, args.dtype)
    layout = plan_generation(
        model,
        batch=args.batch,
        prompt_tokens=args.prompt_tokens,
        max_new_tokens=args.max_new_tokens,
        cache=CACHES.get(args.cache),
        device_memory=args.device_memory,
        host_memory=args.host_memory,
    )
    parts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (path, spec), tier in zip(
        jax.tree.leaves_with_path(model.params), layout.tiers, strict=True
    ):
        name = re.sub(r"\.\d+\.", ".*.", jax.tree_util.keystr(path, simple=True))
        parts[name.removeprefix("model.").removesuffix(".weight")][tier] += shard_bytes(spec)
    parts["all weights"] = sum(parts.values(), Counter())
    kept = layout.plan.resident_bytes - parts["all weights"]["device"]
    parts["cache"]["device"] = kept

    width = max(map(len, parts))
    print(" " * width + "".join(f"{tier:>12}" for tier in TIERS))
    for name, sizes in parts.items():
        cells = (format_size(sizes[tier]) if sizes[tier] else "-" for tier in TIERS)
        print(f"{name:<{width}}" + "".join(f"{cell:>12}" for cell in cells))
    print(f"\nOne decoding step:\n{layout.plan}")
