"""Runs a schedule stage by stage from Python, for arguments on disk."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var
from jax.sharding import Sharding

from jaxcache.graph.fingerprint import fingerprint
from jaxcache.graph.graph import Graph, Split, aval_of, variables
from jaxcache.memory.assembler import Assembler
from jaxcache.memory.buffers import ALIGNMENT, aligned_size
from jaxcache.memory.interrupts import stop_if, uninterrupted
from jaxcache.memory.moves import move
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Stored
from jaxcache.memory.transfers import as_jax_reads_it
from jaxcache.streaming.host_slices import Request, write_rows
from jaxcache.streaming.plan import Plan
from jaxcache.streaming.read_ahead import ReadAhead
from jaxcache.streaming.runner import Runner, shapes
from jaxcache.streaming.schedule import Schedule, Stage, Store


@final
class StagedRunner(Runner):
    """Equal stages share an executable, so a deep model compiles no more than a few layers.

    `replicated` covers the devices that the call runs on.
    `shardings` are those that some outputs must have.
    """

    def __init__(
        self,
        plan: Plan,
        donated: Collection[Var],
        replicated: Sharding,
        options: Mapping[str, Any],
        reader: ReadAhead,
        directory: Directory,
        shardings: Mapping[Var, Sharding],
    ) -> None:
        super().__init__(plan.window)
        self._schedule = plan.schedule
        self._reader = reader
        self._interrupts: list[BaseException] = []  # of the call that has the reader
        self._directory = directory
        self._replicated, self._shardings = replicated, shardings
        device = replicated if replicated.num_devices == 1 else None
        self._executables: dict[Stage, Callable[..., Any]] = {}
        shared: dict[Hashable, Callable[..., Any]] = {}
        for stage, spent in _plain_stages(plan.schedule, donated):
            if (key := (fingerprint(stage.graph), spent)) not in shared:
                shared[key] = _compile(stage.graph, spent, device, options)
            self._executables[stage] = shared[key]
        compiled = [fn for fn in shared.values() if isinstance(fn, jax.stages.Compiled)]
        self.compiled_working_bytes = max(map(_working_bytes, compiled), default=0)
        sources = [f.source for stage in plan.stages[:1] for f in stage.fetches]
        self._first_sources = [plan.schedule.inputs.index(var) for var in sources]
        self._rolls = self.window.wraps(plan.stages) and set(donated).isdisjoint(sources)
        padding = (
            2 * ALIGNMENT * max((len(stage.fetches) for stage in self._executables), default=0)
        )
        # The window is one device's, and the buffer serves all of them.
        fetched = (fetch.target for stage in self._executables for fetch in stage.fetches)
        parts = max((var.parts for var in fetched if isinstance(var, Split)), default=1)
        self._buffer_bytes = aligned_size(self.window.nbytes * parts) + padding

    def __call__(self, *inputs: Any) -> list[Any]:
        arrays = list(map(_as_input, inputs))
        with self._reader.lock, uninterrupted() as self._interrupts:
            try:
                return self._run_on(inputs, arrays)
            except BaseException:
                self._reader.reset()
                raise

    def _run_on(self, inputs: Sequence[Any], arrays: list[Any]) -> list[Any]:
        self._reader.reserve(self._buffer_bytes)
        if not self._rolls:
            return self.run(self._schedule, arrays)
        # A decoding loop calls again with the same weights, so the last stage of one call
        # overlaps the first fetch of the next.
        purpose = [self._schedule, *(inputs[i] for i in self._first_sources)]
        ahead = self._reader.claim(purpose)
        outputs, ahead = self.run_once(self._schedule, arrays, ahead, arrays)
        self._reader.keep(purpose, ahead)
        return outputs

    def start(self, stage: Stage, requests: list[Request], after: Any) -> tuple[Any, Any]:
        return self._reader.start(requests, shapes(stage)), after

    def compute(self, stage: Stage, operands: list[Any], in_flight: Any) -> Sequence[Any]:
        stop_if(self._interrupts)
        if in_flight is None:
            return self._executables[stage](*operands)[0]
        results, in_flight.done = self._executables[stage](*operands, *in_flight.arrays())
        return results

    def hold(self, after: Any) -> Any:
        # Or Python would run ahead of the device, and every queued stage would hold its results.
        return jax.block_until_ready(after)

    def store(self, store: Store, array: Any, target: Any, reading: list[Any]) -> Any:
        # What was made from nothing is on no device in particular.
        own = array.sharding if array.committed else self._replicated
        whole, sharding = aval_of(store.target), self._shardings.get(store.target, own)
        if store.start is None:
            array = array if sharding is array.sharding else jax.device_put(array, sharding)
            return move([array], [store.tier], directory=self._directory)[0]
        if store.tier == "device":
            if target is None:
                target = jnp.zeros(whole.shape, whole.dtype, device=sharding)
            return _write_rows(target, array, store.start)
        target = target or Assembler(whole, sharding, store.tier, self._directory)
        return target.add(array, store.start)

    def scan(self, step: Callable[..., Any], carry: Any, stacked: list[Any], like: Stage) -> Any:
        node = like.graph.nodes[0]
        avals = map(aval_of, node.outputs[len(carry[0]) :])
        collected = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
        order = range(node.params["length"])
        for i in reversed(order) if node.params["reverse"] else order:
            carry, rows = step(carry, i, _take_rows(stacked, i))
            collected = _put_rows(collected, rows, i)
        return carry, collected

    def while_loop(self, test: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
        while test(carry):
            carry = step(carry)
        return carry

    def switch(self, index: Any, branches: list[Callable[[], Any]]) -> Any:
        return branches[int(index)]()


def _as_input(leaf: Any) -> jax.Array | Stored:
    if isinstance(leaf, Stored):
        return as_jax_reads_it(leaf)
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _plain_stages(
    schedule: Schedule, donated: Collection[Var]
) -> Iterator[tuple[Stage, tuple[int, ...]]]:
    """Each stage that needs an executable, with the operands whose buffers its results can take."""
    owned = set(donated)
    for stage in schedule.stages:
        for body in stage.bodies:
            yield from _plain_stages(body, ())
        if stage.bodies:
            # A loop or a branch may return an operand as it is, so that two names share a buffer.
            owned.difference_update(stage.operands)
            continue
        results = variables(stage.graph.outputs)
        wanted = Counter(var.aval for var in results)
        spent, leaving = [], {store.source for store in stage.stores}
        for position, var in enumerate(stage.operands):
            if var in owned and var in stage.dead and var not in leaving and wanted[var.aval] > 0:
                wanted[var.aval] -= 1
                spent.append(position)
        owned.update(results)
        yield stage, tuple(spent)


def _compile(
    graph: Graph, spent: tuple[int, ...], device: Sharding | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    # The extra result tells when the stage has run, even if the next one takes all its buffers.
    def streamed_stage(*inputs: Any) -> tuple[list[Any], jax.Array]:
        return graph(*inputs), jnp.zeros((), jnp.int8)

    jitted = jax.jit(
        streamed_stage, donate_argnums=spent, compiler_options=dict(options), keep_unused=True
    )
    if device is None:  # shardings are only known once the stages before have run
        return jitted
    specs = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=device, weak_type=aval.weak_type)
        for aval in map(aval_of, graph.inputs)
    ]
    return jitted.lower(*specs).compile()


def _working_bytes(compiled: jax.stages.Compiled) -> int:
    stats: Any = compiled.memory_analysis()
    return stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes


_write_rows = jax.jit(write_rows, donate_argnums=0)


@jax.jit
def _take_rows(stacked: list[Any], i: int) -> list[Any]:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), stacked)


@jax.jit(donate_argnums=0)
def _put_rows(stacked: list[Any], rows: list[Any], i: int) -> list[Any]:
    return jax.tree.map(lambda x, row: lax.dynamic_update_index_in_dim(x, row, i, 0), stacked, rows)
