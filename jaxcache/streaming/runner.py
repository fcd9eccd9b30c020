"""The walk through a schedule that both runners share: what is fetched when, and control flow."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxcache.graph.control import split_operands
from jaxcache.graph.graph import aval_of, look_up, variables
from jaxcache.streaming.costs import Window
from jaxcache.streaming.host_slices import Request, write_blocks
from jaxcache.streaming.schedule import Schedule, Stage, Store

Values = dict[Var, Any]


class Row(NamedTuple):
    """`array[indices]`, still offloaded: what one step of a scan gets of a stacked array."""

    array: Any
    indices: tuple[Any, ...]


class Runner(abc.ABC):
    """Runs a schedule, fetching one stage ahead wherever `window` has room."""

    def __init__(self, window: Window) -> None:
        self.window = window

    @abc.abstractmethod
    def start(self, stage: Stage, requests: list[Request], after: Any) -> tuple[Any, Any]:
        """Begins the fetches of `stage`, no sooner than the values in `after` exist.

        Returns the arrays in flight, and `after` as it must be used from here on.
        """

    @abc.abstractmethod
    def compute(self, stage: Stage, operands: list[Any], in_flight: Any) -> Sequence[Any]:
        """The results of `stage`."""

    @abc.abstractmethod
    def hold(self, after: Any) -> Any:
        """`after`, in a form that no work can use before all of it exists."""

    @abc.abstractmethod
    def store(self, store: Store, array: Any, target: Any, reading: list[Any]) -> Any:
        """The new value of `store.target`, which so far is `target` or None.

        `reading` are values that may have been made from it, and may not exist yet.
        """

    @abc.abstractmethod
    def scan(self, step: Callable[..., Any], carry: Any, stacked: list[Any], like: Stage) -> Any:
        """`lax.scan` with the length and direction of `like`; `step` also takes the index."""

    @abc.abstractmethod
    def while_loop(self, test: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
        """As `lax.while_loop`."""

    @abc.abstractmethod
    def switch(self, index: Any, branches: list[Callable[[], Any]]) -> Any:
        """As `lax.switch`."""

    def run(self, schedule: Schedule, inputs: Sequence[Any]) -> list[Any]:
        return self.run_once(schedule, inputs)[0]

    def run_once(
        self,
        schedule: Schedule,
        inputs: Sequence[Any],
        ahead: Any = None,
        next_inputs: Sequence[Any] | None = None,
        *,
        in_loop: bool = False,
    ) -> tuple[list[Any], Any]:
        """The outputs of one run, and the first fetches of a next run on `next_inputs`, if given.

        `ahead` is what the run before this one returned.
        """
        values = {**schedule.constants, **dict(zip(schedule.inputs, inputs, strict=True))}
        # In a loop, a fetch that depended on nothing would be hoisted out of it.
        recent = [var for var in schedule.inputs if in_loop and var not in schedule.offloaded]

        def start(stage: Stage, sources: Values, current: Any) -> tuple[Any, Any]:
            after = look_up(values, recent), current
            in_flight, (renewed, current) = self.start(stage, _requests(stage, sources), after)
            values.update(zip(recent, renewed, strict=True))
            return in_flight, current

        stages = schedule.stages
        for k, (stage, overlaps) in enumerate(
            zip(stages, self.window.overlaps(stages), strict=True)
        ):
            if stage.bodies:
                results = self._control(stage, look_up(values, stage.graph.nodes[0].inputs))
            else:
                current, ahead = ahead, None
                if schedule.is_strict:
                    recent = list(dict.fromkeys((*recent, *stage.operands)))
                if current is None and stage.fetches:
                    current, _ = start(stage, values, None)
                if stage is stages[-1] and next_inputs is not None:
                    sources = dict(zip(schedule.inputs, next_inputs, strict=True))
                    ahead, current = start(stages[0], sources, current)
                elif overlaps:
                    ahead, current = start(stages[k + 1], values, current)
                elif schedule.is_strict:
                    renewed, current = self.hold((look_up(values, recent), current))
                    values.update(zip(recent, renewed, strict=True))
                    del renewed
                results = self.compute(stage, look_up(values, stage.operands), current)
                del current
            made = variables(stage.graph.outputs)
            values.update(zip(made, results, strict=True))
            del results
            for store in stage.stores:
                fetches = enumerate(stages[k + 1].fetches if overlaps else ())
                reading = [ahead[i] for i, fetch in fetches if fetch.source is store.target]
                if store.target in stage.operands:
                    reading = look_up(values, stage.graph.outputs)
                old = values.get(store.target)
                if isinstance(store.start, Var):  # only ever under jit
                    new = write_blocks(old, values[store.source], values[store.start])
                else:
                    new = self.store(store, values[store.source], old, reading)
                values[store.target] = new
                made.append(store.target)
                del old, new, reading
            for var in stage.dead:
                del values[var]
            recent = [var for var in dict.fromkeys(made) if var in values]
        return look_up(values, schedule.outputs), ahead

    def _control(self, stage: Stage, operands: list[Any]) -> Sequence[Any]:
        node = stage.graph.nodes[0]
        fixed, carried, stacked = split_operands(node, operands)
        if node.op == "scan":
            return self._scan(stage, fixed[0], carried, stacked)

        def body(number: int, carry: Sequence[Any] = ()) -> list[Any]:
            return self.run_once(stage.bodies[number], [*fixed[number], *carry], in_loop=True)[0]

        if node.op == "while":
            return self.while_loop(lambda carry: body(0, carry)[0], partial(body, 1), carried)
        return self.switch(operands[0], [partial(body, i) for i in range(len(stage.bodies))])

    def _scan(self, stage: Stage, fixed: list[Any], carried: list[Any], stacked: list[Any]) -> Any:
        (node,), (body,) = stage.graph.nodes, stage.bodies
        away = [var in body.offloaded for var in split_operands(node, body.inputs).stacked]
        last, reverse = node.params["length"] - 1, node.params["reverse"]
        rolls = self.window.rolls(stage)

        def inputs(i: Any, carry: list[Any], rows: list[Any]) -> list[Any]:
            taken = zip(stacked, rows, away, strict=True)
            return [*fixed, *carry, *(_row(whole, i) if a else row for whole, row, a in taken)]

        def step(state: Any, i: Any, rows: list[Any]) -> Any:
            carry, ahead = state
            # After the last step this is out of range: a fetch clamps it, and the result is unused.
            upcoming = inputs(i - 1 if reverse else i + 1, carry, rows) if rolls else None
            outputs, ahead = self.run_once(
                body, inputs(i, carry, rows), ahead, upcoming, in_loop=True
            )
            return (outputs[: len(carry)], ahead), outputs[len(carry) :]

        on_device = [None if a else whole for whole, a in zip(stacked, away, strict=True)]
        ahead = None
        if rolls:
            first = dict(zip(body.inputs, inputs(last * reverse, carried, on_device), strict=True))
            requests = _requests(body.stages[0], first)
            ahead, carried = self.start(body.stages[0], requests, carried)
        (carried, _), collected = self.scan(step, (carried, ahead), on_device, stage)
        return [*carried, *collected]


def shapes(stage: Stage) -> list[tuple[int, ...]]:
    """The shape of each array that `stage` fetches."""
    return [aval_of(fetch.target).shape for fetch in stage.fetches]


def _row(stacked: Any, i: Any) -> Row:
    return (
        Row(stacked.array, (*stacked.indices, i))
        if isinstance(stacked, Row)
        else Row(stacked, (i,))
    )


def _requests(stage: Stage, values: Values) -> list[Request]:
    requests = []
    for fetch in stage.fetches:
        source = values[fetch.source]
        array, indices = source if isinstance(source, Row) else (source, ())
        start = values[fetch.start] if isinstance(fetch.start, Var) else fetch.start
        requests.append(Request(array, indices, start))
    return requests
