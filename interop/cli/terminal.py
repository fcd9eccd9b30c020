"""Keeping text from files, prompts and models from driving the terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    r"""`text` with its control characters spelled out, bar newline and tab.

    >>> print(printable("\x1b[2J"))
    \x1b[2J
    """
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `printable`, with newlines and tabs spelled out too."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")
