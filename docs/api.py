"""Writes api.md from the docstrings of the public names: `python docs/api.py`."""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp

import interop
import jaxcache

PAGE = Path(__file__).with_suffix(".md")
MODULES = {
    "jc": jaxcache,
    "kv": jaxcache.kv,
    "kv.masks": jaxcache.kv.masks,
    "jc.transforms": jaxcache.transforms,
    "interop": interop,
}
START = """# API reference

`python docs/api.py` writes this page from the docstrings. It assumes `import jaxcache as jc`,
`from jaxcache import kv` and `import interop`. A size is in bytes, or a string such as `"8GiB"`.
"""
# Classes that users are given or derive from, and do not call.
NOT_CALLED = """BudgetError CacheError Comparison DeployError Deployed Framework FullLayer Kind
Layer Mask Packed PagedLayer Plan RingLayer StateLayer Step Stored Stream Tokenizer"""
# Classes whose other members serve only the rest of the package.
MEMBERS = {
    "Layer": "capacity is_static is_sliding",
    "Plan": "device_bytes moved_bytes transfer_seconds stages",
    "Stages": "use close",
    "Stored": "nbytes astype rows row",
    **dict.fromkeys(["FullLayer", "Mask", "PagedLayer", "RingLayer", "StateLayer"], ""),
}
# Values, which have no docstring.
VALUES = {
    "PIPELINE": "The built-in `Transform`s, in [their order](deploy.md#the-pipeline).",
    "STAGES": "The names of the stages, in their order.",
}


def page() -> str:
    parts = [START]
    for prefix, module in MODULES.items():
        parts.append(f"## `{prefix}`\n")
        for name in sorted(module.__all__, key=str.lower):
            if name in VALUES:
                parts.append(f"### `{prefix}.{name}`\n\n{VALUES[name]}\n")
            elif not inspect.ismodule(value := getattr(module, name)):
                parts += [f"### `{prefix}.{name}`\n", *described(name, value)]
    return "\n".join(parts)


def described(name: str, value: object) -> Iterator[str]:
    if inspect.isroutine(value) or (inspect.isclass(value) and name not in NOT_CALLED.split()):
        yield f"`{name}{signature(value)}`\n"
    yield f"{prose(value)}\n"
    members = vars(value) if inspect.isclass(value) else {}
    shown = MEMBERS[name].split() if name in MEMBERS else members
    if lines := "".join(member(own, members[own]) for own in shown):
        yield lines


def member(name: str, value: object) -> str:
    is_property = isinstance(value, property | functools.cached_property)
    if name[0] == "_" or not (is_property or inspect.isroutine(value)) or not value.__doc__:
        return ""
    call = "" if is_property else signature(getattr(value, "__func__", value))
    return f"- `.{name}{call}`: {' '.join(prose(value).split())}\n"


def signature(value: object) -> str:
    """With no annotations, and only the defaults that print the same in every process."""
    parameters = [
        x.replace(annotation=x.empty, default=shown(x.default))
        for x in inspect.signature(value).parameters.values()
        if x.name not in ("self", "cls") and x.name[0] != "_"
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def shown(x: object) -> object:
    if isinstance(x, type(jnp.float32)):
        return x.dtype.name
    is_plain = x is inspect.Parameter.empty or isinstance(x, int | float | str | tuple | None)
    return x if is_plain else ...


def prose(value: object) -> str:
    """The docstring without its examples, and with its sections as lists."""
    text = re.sub(r"(?s)\n>>>.*", "", inspect.getdoc(value) or "")
    text = text.replace("Returns:\n   ", "Returns:")
    return re.sub(r"(?m)^ {4}(\*?[\w, ]+):", r"- `\1`:", text).replace("\n" + " " * 8, " ").strip()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
