"""A graph as a picture: a box for each line of the source, and arcs for the values between them."""

import dataclasses
import html
import itertools
import os
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from jaxcache.graph.graph import Graph, Node
from jaxcache.transforms.axes import Sizes
from jaxcache.transforms.flow import Flow
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module, is_narrowed
from jaxcache.transforms.refusals import line_of
from jaxcache.transforms.stateful import MATCHED, stateful

_ROW, _WIDTH, _MARGIN, _LETTERS = 26, 640, 130, 58
_PLAIN, _MIXING, _CACHED = "#eef1f5", "#ffd9b8", "#c4ebcd"


@dataclasses.dataclass(frozen=True)
class Picture:
    """Shows itself in a notebook. Orange boxes mix tokens, and green ones keep a cache."""

    svg: str = dataclasses.field(repr=False)

    def _repr_svg_(self) -> str:
        return self.svg


def draw(module: Module, *, directory: str | os.PathLike[str] | None = None) -> tuple[Module, Info]:
    """Puts each graph's `Picture` in `module.pictures`, and in a file of any `directory`."""
    pictures = {name: picture(graph, module.sizes) for name, graph in module.graphs.items()}
    if directory is not None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, drawn in pictures.items():
            Path(directory, f"{quote(name, safe='')}.svg").write_text(drawn.svg, encoding="utf-8")
    return module.replace(pictures=pictures), Info.of(len(pictures))


def picture(graph: Graph, sizes: Sizes) -> Picture:
    mixers = {} if is_narrowed(graph) else Flow(graph, sizes).mixers

    def colour(node: Node) -> str:
        is_mixing = node in mixers or node.op in MATCHED
        return _CACHED if stateful(node) else _MIXING if is_mixing else _PLAIN

    boxes = [
        (key, list(nodes))
        for key, nodes in itertools.groupby(graph.nodes, lambda x: (_line(x), colour(x)))
    ]
    row_of = {
        var: i for i, (_, nodes) in enumerate(boxes) for node in nodes for var in node.outputs
    }
    parts = []
    for i, ((line, fill), nodes) in enumerate(boxes):
        y = i * _ROW + _ROW // 2
        for source in {row_of[var] for node in nodes for var in node.reads if var in row_of} - {i}:
            bulge = _MARGIN * (1 - 0.96 / (1 + (i - source) / 8)) * 1.3
            start = source * _ROW + _ROW // 2 + 3
            curve = f"M{_WIDTH} {start}c{bulge:.0f} 0 {bulge:.0f} {y - start - 3} 0 {y - start - 3}"
            parts.append(f'<path d="{curve}" fill="none" stroke="#7a8699"/>')
        parts.append(
            f'<rect x="2" y="{y - 11}" width="{_WIDTH - 2}" height="22" rx="4" fill="{fill}"/>'
            f'<text x="8" y="{y + 4}" fill="#667">{html.escape(line[-22:])}</text>'
            f'<text x="180" y="{y + 4}">{html.escape(_summary(nodes))}</text>'
        )
    size = f'width="{_WIDTH + _MARGIN}" height="{len(boxes) * _ROW}"'
    return Picture(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
        f'<rect {size} fill="white"/>{"".join(parts)}</svg>'
    )


def _line(node: Node) -> str:
    """As `file:line`, from `path:line:column (function)`."""
    return ":".join(os.path.basename(line_of(node)).split(":")[:2])


def _summary(nodes: list[Node]) -> str:
    counts = Counter(node.op for node in nodes)
    text = ", ".join(op if count == 1 else f"{op} ×{count}" for op, count in counts.items())
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…"
