"""Show a checkpoint's tensors as a tree, with dtypes, sizes, ties and unusual layouts."""

import argparse
import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from interop.checkpoints.reading import open_checkpoint
from interop.cli.options import add_checkpoint_options
from interop.cli.terminal import one_line
from jaxcache import Stored
from jaxcache.memory.regions import regions
from jaxcache.memory.sizes import format_size

_DEEPEST = 24


@dataclasses.dataclass
class _Node:
    """Two are equal if their tensors are alike, so that repeated layers can be shown once."""

    description: str = ""
    note: str = ""
    nbytes: int = 0
    children: defaultdict[str, "_Node"] = dataclasses.field(
        default_factory=lambda: defaultdict(_Node)
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_options(parser, "CHECKPOINT")
    parser.add_argument("--all", action="store_true", help="list repeated layers one by one")


def run(args: argparse.Namespace) -> None:
    arrays, _, left_out = open_checkpoint(args.checkpoint, args.revision, args.entry)
    first = {id(array): name for name, array in reversed(arrays.items())}
    distinct = {name: array for name, array in arrays.items() if first[id(array)] == name}
    overlaps = _overlaps(distinct)
    root, totals, counts = _Node(), Counter[str](), Counter[str]()
    for name, array in arrays.items():
        nodes = [root]
        for part in name.split(".", _DEEPEST):
            nodes.append(nodes[-1].children[part])
        nodes[-1].description = f"{array.dtype.name}{list(array.shape)}"
        if name not in distinct:
            nodes[-1].note = f"tied to {first[id(array)]}"
            continue
        nodes[-1].note = "; ".join(filter(None, [_layout(array), overlaps.get(name)]))
        totals[array.dtype.name] += array.nbytes
        counts[array.dtype.name] += array.size
        for node in nodes:
            node.nbytes += array.nbytes

    rows = [tuple(map(one_line, row)) for row in _rows(root, "", args.all)]
    widths = [min(max((len(row[i]) for row in rows), default=0), 60) for i in (0, 1)]
    for name, description, size, note in rows:
        print(f"{name:<{widths[0]}}  {description:<{widths[1]}}  {size:>10}  {note}".rstrip())
    ties = f", under {len(arrays):,} names" * (len(arrays) > len(distinct))
    print(f"\nTensors: {len(distinct):,}{ties}; {format_size(root.nbytes)}")
    for dtype, nbytes in totals.most_common():
        print(f"  {dtype}: {counts[dtype]:,} values, {format_size(nbytes)}")
    if left_out:
        print(one_line(f"Not shown (see --entry): {', '.join(left_out)}"))


def _rows(node: _Node, indent: str, shows_all: bool) -> Iterator[tuple[str, str, str, str]]:
    runs: list[list[str]] = []
    for key in sorted(node.children, key=_in_natural_order):
        last = runs[-1][-1] if runs else ""
        follows = _is_number(key) and _is_number(last) and int(key) == int(last) + 1
        if follows and not shows_all and node.children[key] == node.children[last]:
            runs[-1].append(key)
        else:
            runs.append([key])
    for first, *rest in runs:
        child, name = node.children[first], f"{first}-{rest[-1]}" if rest else first
        while len(child.children) == 1 and not child.description and not rest:
            ((key, child),) = child.children.items()
            name += f".{key}"
        size = format_size(child.nbytes) if child.nbytes else ""
        note = f"each of {len(rest) + 1}  {child.note}" if rest else child.note
        yield indent + name, child.description, size, note
        yield from _rows(child, f"{indent}  ", shows_all)


def _is_number(key: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", key) is not None


def _in_natural_order(key: str) -> Any:
    return (0, int(key)) if _is_number(key) else (1, 0)


def _layout(array: Stored) -> str:
    if (layout := array.layout).is_row_major:
        return ""
    strides = [stride // array.encoding.itemsize for stride in layout.strides]
    if not layout.is_dense:
        kind = "with gaps" if layout.has_gaps else "expanded"
    elif array.ndim > 3 and strides[1] == 1:
        kind = "channels last"
    else:
        kind = "transposed"
    return f"{kind}, strides {strides}"


def _overlaps(arrays: dict[str, Stored]) -> dict[str, str]:
    names = list(arrays)
    groups = (sorted(region.members) for region in regions(list(arrays.values()), touching=False))
    return {names[i]: f"overlaps {names[first]}" for first, *rest in groups for i in rest}
