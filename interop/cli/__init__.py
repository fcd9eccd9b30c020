"""The `jaxcache` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from interop.cli import convert, generate, inspect, plan
from interop.cli.terminal import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message} (see {self.prog} --help)", status=2)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"jaxcache: {printable(' '.join(message.split()))}", file=sys.stderr)
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _Parser(
        prog="jaxcache", description="Run PyTorch checkpoints in JAX, within a budget."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in generate, plan, inspect, convert:
        name = command.__name__.rpartition(".")[2]
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_options(options)
        options.set_defaults(run=command.run)
    args = parser.parse_args(argv)

    from huggingface_hub import utils as hub

    hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        hub.disable_progress_bars()
    try:
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _fail("interrupted", status=130)
    except BrokenPipeError:  # as in `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ArithmeticError, MemoryError, OSError, ValueError, jax.errors.JaxRuntimeError) as error:
        _fail(str(error))
