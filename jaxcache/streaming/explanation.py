"""A plan for people: a table for the terminal, and a timeline for notebooks."""

import html
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax.extend import source_info_util

from jaxcache.graph import work
from jaxcache.graph.graph import aval_of, nbytes
from jaxcache.memory.sizes import format_size, size_table
from jaxcache.streaming import costs

if TYPE_CHECKING:
    from jaxcache.streaming.plan import Plan

_WIDTH, _MARGIN = 640, 70
_COLOURS = {"resident": "#9aa5b1", "working": "#2b7bba", "in flight": "#f0a030"}
_TRAFFIC_COLOURS = {"fetched": "#f0a030", "stored": "#3a9e6e"}


def compute_seconds(plan: "Plan") -> float:
    return sum(work.graph_seconds(stage.graph) for stage in plan.stages)


def transfer_seconds(plan: "Plan") -> float:
    """The link carries both ways at once, and a disk does not."""
    stores = [store for stage in plan.stages for store in stage.stores if store.tier != "device"]
    on_disk = plan.disk_sources.union(store.target for store in stores if store.tier == "disk")
    fetched = costs.fetched_bytes(plan.schedule)
    stored = Counter[object]()
    for store in stores:
        stored[store.target] += nbytes(store.source)
    link = max(fetched.total(), stored.total()) / work.LINK_BYTES_PER_SECOND
    return max(link, sum(fetched[v] + stored[v] for v in on_disk) / work.DISK_BYTES_PER_SECOND)


def table(plan: "Plan") -> str:
    rows = {
        "device": plan.device_bytes,
        "  resident": plan.resident_bytes,
        "  in flight": plan.in_flight[plan.peak_stage],
        "  working": plan.working_bytes,
        "host": plan.host_bytes,
        "disk": plan.disk_bytes,
        "moved per call": plan.moved_bytes,
    }
    count = len(plan.stages)
    moving, computing = (
        f"{1e3 * x:,.1f} ms" for x in (plan.transfer_seconds, plan.compute_seconds)
    )
    return (
        f"{size_table(rows)} in {count} stage{'s' * (count != 1)}\n{_peak(plan)}"
        f"On an H100, roughly {moving} of transfers beside {computing} of compute"
    )


def _peak(plan: "Plan") -> str:
    nodes = plan.stages[plan.peak_stage].graph.nodes if plan.stages else ()
    if not (made := [(var, node) for node in nodes for var in node.outputs if nbytes(var)]):
        return ""
    var, node = max(made, key=lambda pair: nbytes(pair[0]))
    place = os.path.basename(source_info_util.summarize(node.eqn.source_info))
    value = f"{aval_of(var).dtype.name}{list(aval_of(var).shape)}"
    source = f"{node.op} at {place}" if place else node.op
    return f"The peak is in stage {plan.peak_stage + 1}, which makes {value} by {source}\n"


def timeline(plan: "Plan") -> str:
    """Device memory and traffic, stage by stage, as an SVG picture above the table."""
    count = len(plan.profile)
    memory = [[plan.resident_bytes] * count, plan.profile, plan.in_flight]
    traffic = [
        [stage.fetched_bytes for stage in plan.stages],
        [s.stored_bytes for s in plan.stages],
    ]
    parts = [
        *_chart("Device memory", dict(zip(_COLOURS.items(), memory, strict=True)), 24, 150),
        *_chart("Transfers", dict(zip(_TRAFFIC_COLOURS.items(), traffic, strict=True)), 210, 70),
        f'<text x="{_MARGIN}" y="296">stage 1</text>',
        f'<text x="{_MARGIN + _WIDTH}" y="296" text-anchor="end">stage {count}</text>',
    ]
    size = f'width="{_MARGIN + _WIDTH + 4}" height="304"'
    style = 'font-family="sans-serif" font-size="12" fill="currentColor"'
    picture = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(parts)}</svg>'
    return f"<div>{picture}<pre>{html.escape(table(plan))}</pre></div>"


def _chart(
    title: str, series: dict[tuple[str, str], Sequence[int]], top: int, height: int
) -> list[str]:
    """Stacked steps, with a legend and a scale."""
    tops = list(
        itertools.accumulate(series.values(), lambda a, b: list(map(sum, zip(a, b, strict=True))))
    )
    peak, bottom = max(tops[-1], default=0), top + height
    scale = height / max(peak, 1)
    parts = [f'<text x="{_MARGIN}" y="{top - 8}" font-weight="bold">{title}</text>']
    for number, ((label, colour), values) in reversed(
        list(enumerate(zip(series, tops, strict=True)))
    ):
        steps = "".join(
            f"V{bottom - scale * value:.1f}H{_MARGIN + _WIDTH * i / len(values):.1f}"
            for i, value in enumerate(values, 1)
        )
        x = _MARGIN + 340 + 100 * number
        parts += [
            f'<path d="M{_MARGIN} {bottom}{steps}V{bottom}Z" fill="{colour}"/>',
            f'<rect x="{x}" y="{top - 18}" width="10" height="10" fill="{colour}"/>',
            f'<text x="{x + 14}" y="{top - 8}">{label}</text>',
        ]
    for y, size in (top + 8, peak), (bottom, 0):
        parts.append(
            f'<text x="{_MARGIN - 6}" y="{y}" text-anchor="end">{format_size(size)}</text>'
        )
    return parts
