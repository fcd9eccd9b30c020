"""A model's streamed step and its placed weights, kept from one request to the next."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from jaxcache.generation.batching import SMALLEST_CHUNK, chunk_widths, power_of_two
from jaxcache.generation.model import Model
from jaxcache.generation.sampling import Sampler
from jaxcache.memory.abstract import pretend_to_move
from jaxcache.memory.moves import lies_in, move
from jaxcache.memory.progress import bytes_bar
from jaxcache.memory.stored import Tier
from jaxcache.memory.threads import with_current_settings
from jaxcache.memory.tiers import a_device, default_sharding
from jaxcache.streaming.plan import BudgetError, Plan
from jaxcache.streaming.stream import stream

_CHUNK_TOKENS = 4096  # over all rows
_CPU_CHUNK = 256  # per row

# With these, XLA compiles "multiply, then sum" into one vectorised pass over a matrix. By default
# it stores the products first. For one token that pass is the fastest product on CPU.
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
    # The default order starts all that can start, and so holds every layer's scratch at once.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class Shape(NamedTuple):
    """What decides how a request is compiled."""

    batch: int
    longest: int  # the tokens of its longest prompt
    capacity: int
    kind: Any
    sampler: Sampler
    inputs: dict[str, Any]

    @property
    def key(self) -> Hashable:
        leaves, treedef = jax.tree.flatten((self.sampler, self.inputs))
        bucket = -(-self.longest // SMALLEST_CHUNK)
        return self.batch, bucket, self.capacity, self.kind, treedef, *map(jax.typeof, leaves)


class Layout(NamedTuple):
    width: int  # of a chunk of the prompts
    tiers: list[Tier]  # of the weights
    plan: Plan  # of a decoding step


class Session:
    """One model under one pair of budgets.

    `advance(params, cache, tokens, positions, sampler, inputs)` runs one step, and returns the
    cache, and the tokens and positions for the step after.
    """

    def __init__(self, model: Model, device_memory: int | None, host_memory: int | None) -> None:
        on_cpu = a_device(default_sharding()).platform == "cpu"
        self.advance = stream(
            _advance(model.step),
            device_memory,
            host_memory,
            donate_argnums=1,
            resident_argnums=(1, 2, 3, 4, 5),
            compiler_options=_CPU_OPTIONS if on_cpu else None,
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

    @classmethod
    def of(cls, model: Model, device_memory: int | None, host_memory: int | None) -> "Session":
        """The model's last session, or a new one if budgets or weights have changed."""
        leaves, treedef = jax.tree.flatten(model.params)
        last = model._kept.get(cls)
        if (
            last is None
            or (last._budgets, last._treedef) != ((device_memory, host_memory), treedef)
            or any(a is not b for a, b in zip(leaves, last._originals, strict=True))
        ):
            last = model._kept[cls] = cls(model, device_memory, host_memory)
        return last

    def layout(self, shape: Shape, *, progress: bool = False, compiled: bool = True) -> Layout:
        """The chunk width and tiers for requests of this shape, with their steps `compiled`."""
        if shape.key in self._layouts:
            return self._layouts[shape.key]
        # Wide chunks fetch the weights fewer times. On CPU, narrow ones stay in its caches.
        width = _CPU_CHUNK if self._on_cpu else max(_CHUNK_TOKENS // power_of_two(shape.batch), 1)
        width = max(chunk_widths(shape.longest, width))
        with tqdm(desc="Compiling", total=2, unit="step", disable=not progress) as bar:
            while True:
                try:
                    layout = self._layout_at(shape, width, bar if compiled else None)
                except BudgetError:
                    if width == 1:
                        raise
                    layout = None
                if layout is not None:
                    break
                width //= 2
        if compiled:
            self._layouts[shape.key] = layout
        return layout

    def _layout_at(self, shape: Shape, width: int, bar: Any) -> Layout | None:
        """None if chunks this wide would push too many weights off the device."""
        widths = sorted({1, *chunk_widths(shape.longest, width)}, reverse=True)
        cache = self.init_cache.eval_shape(shape.batch, shape.capacity, shape.kind)
        ids = [jax.ShapeDtypeStruct((shape.batch, n), jnp.int32) for n in widths]
        steps = [(cache, x, x, shape.sampler, shape.inputs) for x in ids]

        def attempt(tiers: list[Tier]) -> Layout | None:
            params = self._treedef.unflatten(pretend_to_move(self._originals, tiers))
            plans = [self.advance.plan(params, *step) for step in steps]
            crowds = plans[0].moved_bytes and plans[0].working_bytes * 8 > plans[0].device_bytes
            if crowds and width > SMALLEST_CHUNK:
                return None
            if bar is not None:
                bar.reset(len(steps))
                compile_step = with_current_settings(partial(self.advance.compile, params))
                with ThreadPoolExecutor() as pool:
                    for _ in pool.map(compile_step, *zip(*steps, strict=True)):
                        bar.update()
            self._last_tiers[shape.batch, shape.capacity] = tiers
            return Layout(width, tiers, plans[-1])

        def tiers_for(step: tuple[Any, ...]) -> list[Tier]:
            params = self._treedef.unflatten(self._placed)
            return jax.tree.leaves(self.advance.tiers(params, *step)[0])

        # The tiers of a similar request come first: its executables are compiled already.
        if (last := self._last_tiers.get((shape.batch, shape.capacity))) is not None:
            with contextlib.suppress(BudgetError):
                return attempt(last)
        return attempt(tiers_for(steps[0]))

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
        sampler: Sampler,
        inputs: dict[str, Any],
    ) -> tuple[Any, jax.Array, jax.Array]:
        logits, cache = step(params, cache, tokens, positions, last_only=True, **inputs)
        last = positions[:, -1]
        return cache, sampler(logits[:, -1], jnp.maximum(last, 0))[:, None], last[:, None] + 1

    return advance
