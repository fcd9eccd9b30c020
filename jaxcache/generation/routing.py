"""Which request, and which row of the cache, each row of a step is."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxcache import kv
from jaxcache.kv import serving


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """By default, row `i` is request `i`, in row `i` of the cache. Each array is `[batch, ...]`."""

    requests: Any = None
    parents: Any = None  # for beams: the row that each continues
    slots: Any = None  # for requests that take turns: their rows of the cache,
    tables: Any = None  # and their pages
    # An input whose first axis is this long has a row for each request.
    count: int = dataclasses.field(default=-1, metadata={"static": True})

    def inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        def own(x: Any) -> Any:
            return x[self.requests] if jnp.shape(x)[:1] == (self.count,) else x

        return inputs if self.requests is None else jax.tree.map(own, inputs)

    def enter(self, cache: Any, positions: jax.Array) -> Any:
        """The cache that the model sees."""
        step = kv.step(positions, state_slots=self.slots)
        if self.slots is not None:
            return serving.lend(cache, step, self.tables)
        return kv.reserve(
            cache if self.parents is None else kv.reorder(cache, self.parents), step.counts
        )

    def leave(self, cache: Any, seen: Any, positions: jax.Array) -> Any:
        if self.slots is None:
            return seen
        return serving.take_back(cache, seen, kv.step(positions, state_slots=self.slots))
