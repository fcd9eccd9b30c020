"""A model's streamed step and its placed weights, kept from one request to the next."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcache.generation.batching import SMALLEST_CHUNK, power_of_two
from jaxcache.generation.model import Model
from jaxcache.generation.routing import Routing
from jaxcache.memory.abstract import pretend_to_move
from jaxcache.memory.capacity import free_device_bytes
from jaxcache.memory.interrupts import uninterrupted
from jaxcache.memory.moves import lies_in, move
from jaxcache.memory.progress import bytes_bar, steps_bar
from jaxcache.memory.stored import Tier
from jaxcache.memory.threads import with_current_settings
from jaxcache.memory.tiers import a_device, default_sharding, shard_bytes
from jaxcache.streaming.budgets import UNLIMITED
from jaxcache.streaming.plan import BudgetError, Plan
from jaxcache.streaming.stream import stream

_CHUNK_TOKENS = 4096  # over all rows
_CPU_CHUNK = 256  # per row

# With these, XLA compiles "multiply, then sum" into one vectorised pass over a matrix. By default
# it stores the products first. For one token that pass is the fastest product on CPU.
CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
    # The default order starts all that can start, and so holds every layer's scratch at once.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class Call(NamedTuple):
    """The arguments of one step, after the weights."""

    cache: Any
    tokens: Any
    positions: Any
    chooser: Any  # makes tokens of logits
    inputs: dict[str, Any]
    routing: Routing


def abstract_ids(rows: int, width: int) -> tuple[Any, Any]:
    """Tokens and positions."""
    return (jax.ShapeDtypeStruct((rows, width), jnp.int32),) * 2


class Work(NamedTuple):
    """What decides how a request is compiled."""

    family: Hashable  # requests of one family are likely to share their tiers, and so executables
    variant: Hashable
    arrays: Any  # whose types matter too
    widest: int  # the most tokens worth reading in one chunk
    # For chunks of a width: a call that needs as much memory as any, and the calls that are made.
    calls: Callable[[int], tuple[Call, list[Call]]]

    @property
    def key(self) -> Hashable:
        leaves, treedef = jax.tree.flatten(self.arrays)
        return self.family, self.variant, treedef, *map(jax.typeof, leaves)


class Layout(NamedTuple):
    width: int  # of a chunk of the prompts
    tiers: list[Tier]  # of the weights
    plan: Plan  # of a decoding step


class Session:
    """One model under one pair of budgets.

    `advance(params, *call)` runs one step, and returns the cache, what was chosen, and the
    positions for the step after.
    """

    _choosing = threading.Lock()  # Two sessions for one model would each load its weights.

    def __init__(self, model: Model, device_memory: int | None, host_memory: int | None) -> None:
        on_cpu = a_device(default_sharding()).platform == "cpu"
        self.advance = stream(
            _advance(model.step),
            device_memory,
            host_memory,
            donate_argnums=1,
            resident_argnums=(1, 2, 3, 4, 5, 6),
            compiler_options=CPU_OPTIONS if on_cpu else None,
        )
        self.init_cache = jax.jit(model.init_cache, static_argnums=(0, 1, 2))
        self.lock = threading.RLock()
        self._on_cpu = on_cpu
        self._budgets = device_memory, host_memory
        self._treedef: Any
        self._originals, self._treedef = jax.tree.flatten(model.params)
        self._placed = list(self._originals)
        self._last_tiers: dict[Hashable, list[Tier]] = {}
        self._layouts: dict[Hashable, Layout] = {}
        self._spare: dict[Hashable, int] = {}

    @classmethod
    def of(cls, model: Model, device_memory: int | None, host_memory: int | None) -> "Session":
        """The model's last session, or a new one if budgets or weights have changed."""
        leaves, treedef = jax.tree.flatten(model.params)
        with cls._choosing:
            last = model._kept.get(cls)
            if (
                last is None
                or (last._budgets, last._treedef) != ((device_memory, host_memory), treedef)
                or any(a is not b for a, b in zip(leaves, last._originals, strict=True))
            ):
                last = model._kept[cls] = cls(model, device_memory, host_memory)
        return last

    def widest(self, batch: int) -> int:
        """Wide chunks fetch the weights fewer times. On CPU, narrow ones stay in its caches."""
        return _CPU_CHUNK if self._on_cpu else max(_CHUNK_TOKENS // power_of_two(batch), 1)

    def layout(self, work: Work, *, progress: bool = False, compiled: bool = True) -> Layout:
        """The chunk width and tiers for such `work`, with its steps `compiled`."""
        if work.key in self._layouts:
            return self._layouts[work.key]
        width = work.widest
        with steps_bar("Compiling", 2, progress) as bar:
            while True:
                try:
                    layout = self._layout_at(work, width, bar if compiled else None)
                except BudgetError:
                    if width == 1:
                        raise
                    layout = None
                if layout is not None:
                    break
                width //= 2
        if compiled:
            self._layouts[work.key] = layout
        return layout

    def spare_bytes(self, work: Work) -> int:
        """What `work` leaves of the device, with all the weights on it."""
        if work.key not in self._spare:
            if (budget := self._budgets[0]) is None:
                placed = sum(shard_bytes(x) for x in self._placed if lies_in(x, "device"))
                free = free_device_bytes(a_device(default_sharding()))
                budget = UNLIMITED if free is None else free + placed
            params = self._pretend(["device"] * len(self._originals))
            try:
                used = self.advance.plan(params, *work.calls(work.widest)[0]).device_bytes
            except BudgetError:
                used = budget
            self._spare[work.key] = max(budget - used, 0)
        return self._spare[work.key]

    def _pretend(self, tiers: Sequence[Tier]) -> Any:
        return self._treedef.unflatten(pretend_to_move(self._originals, tiers))

    def _layout_at(self, work: Work, width: int, bar: Any) -> Layout | None:
        """None if chunks this wide would push too many weights off the device."""
        largest, calls = work.calls(width)

        def attempt(tiers: list[Tier]) -> Layout | None:
            params = self._pretend(tiers)
            plans = [self.advance.plan(params, *call) for call in (largest, *calls)]
            crowds = plans[0].moved_bytes and plans[0].working_bytes * 8 > plans[0].device_bytes
            if crowds and width > SMALLEST_CHUNK:
                return None
            if bar is not None:
                bar.reset(len(calls))
                compile_step = with_current_settings(partial(self.advance.compile, params))
                with uninterrupted(), ThreadPoolExecutor() as pool:
                    for _ in pool.map(compile_step, *zip(*calls, strict=True)):
                        bar.update()
            self._last_tiers[work.family] = tiers
            return Layout(width, tiers, plans[-1])

        # The tiers of a similar request come first: its executables are compiled already.
        if (last := self._last_tiers.get(work.family)) is not None:
            with contextlib.suppress(BudgetError):
                return attempt(last)
        placed = self._treedef.unflatten(self._placed)
        return attempt(jax.tree.leaves(self.advance.tiers(placed, *largest)[0]))

    def params(self, tiers: Sequence[Tier], *, progress: bool) -> Any:
        """The weights in `tiers`. Those that are there already are not moved again."""
        # Copies in the wrong tier go before new ones come.
        self._placed = [
            placed if lies_in(placed, tier) else original
            for placed, original, tier in zip(self._placed, self._originals, tiers, strict=True)
        ]
        pairs = zip(self._placed, tiers, strict=True)
        if total := sum({id(x): x.nbytes for x, tier in pairs if not lies_in(x, tier)}.values()):
            with bytes_bar("Loading", total, progress) as bar:
                self._placed = move(self._placed, tiers, on_moved=bar.update)
        return self._treedef.unflatten(self._placed)


def _advance(step: Callable[..., tuple[Any, Any]]) -> Callable[..., Any]:
    def advance(
        params: Any,
        cache: Any,
        tokens: jax.Array,
        positions: jax.Array,
        chooser: Any,
        inputs: dict[str, Any],
        routing: Routing,
    ) -> tuple[Any, Any, jax.Array]:
        seen, inputs = routing.enter(cache, positions), routing.inputs(inputs)
        logits, seen = step(params, seen, tokens, positions, last_only=True, **inputs)
        last = positions[:, -1]
        chosen = chooser(logits[:, -1], jnp.maximum(last, 0), routing.requests)
        return routing.leave(cache, seen, positions), chosen, last[:, None] + 1

    return advance
