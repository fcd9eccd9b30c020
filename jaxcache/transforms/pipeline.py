"""Transforms, and running them stage by stage."""

import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxcache.graph.graph import Graph
from jaxcache.memory.collection import without_collecting
from jaxcache.transforms.cleaning import check_shapes, merge_common_subexpressions
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module

STAGES = (
    *("factory", "export", "post_export", "pattern_matcher", "sharding", "weight_load"),
    *("post_load_fusion", "cache_init", "visualize", "compile"),
)


@dataclasses.dataclass(frozen=True)
class Transform:
    """A function, and how the pipeline runs it.

    Attributes:
        fn: `fn(graph, module, **options)` gives `(graph, Info)`. If not `run_per_graph`,
            `fn(module, **options)` gives `(module, Info)`. It changes nothing in place.
        stage: One of `STAGES`.
        name: Its key in a config and in the report. By default, the function's.
        skip_on_error: Whether an error leaves the module as it was, and goes into the report.
        needs_clean_graph, needs_valid_shapes: Whether dead and repeated code is removed, and
            whether shapes are checked, before it runs. An `Info` that says so spares the work.
        leaves_clean_graph, leaves_valid_shapes: The same, after it.
        options: Keyword arguments for `fn`, which a config can overrule.
    """

    fn: Callable[..., tuple[Any, Info]]
    stage: str
    _: dataclasses.KW_ONLY
    name: str = ""
    enabled: bool = True
    skip_on_error: bool = False
    run_per_graph: bool = True
    needs_clean_graph: bool = False
    needs_valid_shapes: bool = False
    leaves_clean_graph: bool = False
    leaves_valid_shapes: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or getattr(self.fn, "__name__", repr(self.fn)))
        if self.stage not in STAGES:
            raise ValueError(f"{self.name} has the stage {self.stage!r}, not one of {STAGES}")
        if self.run_per_graph and self.stage in STAGES[:2]:
            raise ValueError(f"{self.name} runs before there are graphs: set run_per_graph=False")


class Entry(NamedTuple):
    name: str
    stage: str
    info: Info
    seconds: float
    error: str | None = None


class Report(dict[str, Entry]):
    """What each transform did, by name and in order. It prints as a table."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        lines = [f"{'':<{width}}  {'stage':<16}  matches  seconds"]
        for name, stage, info, seconds, error in self.values():
            matches, note = "-" if info.skipped else info.num_matches, f"  {error!r}" * bool(error)
            lines.append(f"{name:<{width}}  {stage:<16}  {matches:>7}  {seconds:7.3f}{note}")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


@without_collecting()
def run(module: Module, transforms: Iterable[Transform]) -> tuple[Module, Report]:
    """The module after `transforms`, and a report of what each did.

    They run by stage, and within one in the order given. `deploy` runs all of `PIPELINE`.
    """
    report, state = Report(), Info()
    for transform in sorted(transforms, key=lambda transform: STAGES.index(transform.stage)):
        start, info, error = time.perf_counter(), Info(skipped=True), None
        if transform.enabled:
            module, state = _tidied(
                module, state, transform.needs_clean_graph, transform.needs_valid_shapes
            )
            try:
                module, info, state = _applied(transform, module, state)
            except Exception as raised:
                if not transform.skip_on_error:
                    raised.add_note(f"in the transform {transform.name!r}")
                    raise
                error = f"{type(raised).__name__}: {raised}"
        seconds = time.perf_counter() - start
        report[transform.name] = Entry(transform.name, transform.stage, info, seconds, error)
    return module, report


def _applied(transform: Transform, module: Module, state: Info) -> tuple[Module, Info, Info]:
    """The new module, what the transform did, and what now holds of the graphs."""
    fn = functools.partial(transform.fn, **transform.options)
    new, info = (
        _on_each_graph(fn, module) if transform.run_per_graph else _checked(fn(module), Module)
    )
    if info.skipped:
        return module, info, state
    new, state = _tidied(new, info, transform.leaves_clean_graph, transform.leaves_valid_shapes)
    return new, state, state


def _tidied(module: Module, state: Info, clean: bool, shapes: bool) -> tuple[Module, Info]:
    for is_wanted, fn in (
        (clean and not state.is_clean, merge_common_subexpressions),
        (shapes and not state.has_valid_shapes, check_shapes),
    ):
        if is_wanted and module.signatures:
            module, info = _on_each_graph(fn, module)
            state |= dataclasses.replace(info, num_matches=0)
    return module, state


def _on_each_graph(fn: Callable[..., Any], module: Module) -> tuple[Module, Info]:
    if not all(isinstance(x, Graph) for x in module.graphs.values()):
        raise ValueError("the module's graphs are still functions: `export` must run first")
    results = {name: _checked(fn(x, module), Graph) for name, x in module.graphs.items()}
    infos = [info for _, info in results.values()] or [Info(skipped=True)]
    graphs = {name: graph for name, (graph, info) in results.items() if not info.skipped}
    return module.replace(graphs={**module.graphs, **graphs}), functools.reduce(
        operator.and_, infos
    )


def _checked(result: Any, kind: type) -> tuple[Any, Info]:
    if not isinstance(result, tuple) or tuple(map(type, result)) != (kind, Info):
        raise TypeError(f"the transform must return ({kind.__name__}, Info), not {result!r:.80}")
    return result
