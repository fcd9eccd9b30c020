"""State that does not grow with the text: a causal convolution's last inputs, or a recurrence's.

Position 0 starts a row afresh, so sequences can be packed, and padding leaves the state alone.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.kv.cache import with_faults_shown
from jaxcache.kv.faults import Fault, noted
from jaxcache.kv.layer import DROP, STATIC, Layer, check_sizes, counters, pytree
from jaxcache.kv.steps import Step, step


@final
@pytree
class StateLayer(Layer):
    """A layer of a `Convolution` or `Recurrent` cache: its last few inputs or states."""

    history: jax.Array  # [batch, slots, ...], the latest last
    undoable: jax.Array  # [batch]: the tokens that can be taken back
    spare: int = dataclasses.field(metadata=STATIC)

    @property
    def capacity(self) -> int:
        return self.history.shape[self.lengths.ndim]

    def cropped(self, lengths: jax.Array) -> Self:
        count = self.lengths - lengths
        earlier = jnp.maximum(jnp.arange(self.capacity) - count[:, None], 0)
        return self.replace(
            history=_along_rows(self.history, earlier),
            lengths=lengths,
            undoable=jnp.maximum(self.undoable - count, 0),
            faults=noted(self.faults, Fault.ROLLBACK, (count > self.undoable) & (lengths > 0)),
        )

    def emptied(self, rows: jax.Array) -> Self:
        return self._started_again(rows).replace(undoable=jnp.where(rows, 0, self.undoable))

    def advanced(self, history: jax.Array, now: Step) -> Self:
        is_active = now.state_slots >= 0
        follows = now.is_unbroken & ((now.starts == self.lengths) | (now.starts == 0))
        return self.replace(
            history=history.astype(self.history.dtype),
            lengths=jnp.where(is_active, now.lengths, self.lengths),
            undoable=jnp.minimum(self.undoable + now.counts, self.spare),
            faults=noted(self.faults, Fault.OUT_OF_ORDER, is_active & ~follows),
        )


def _empty(batch: int, slots: int, shape: Any, dtype: Any, spare: int) -> StateLayer:
    check_sizes(1, batch=batch)
    history, undoable = jnp.zeros((batch, slots, *shape), dtype), jnp.zeros(batch, jnp.int32)
    return StateLayer(**counters(batch), history=history, undoable=undoable, spare=spare)


@final
@dataclasses.dataclass(frozen=True)
class Convolution:
    """The cache for `convolve`, which keeps the last inputs of a window of `width`.

    It keeps `spare` more, so that `kv.crop` can take back as many tokens.
    """

    width: int
    spare: int = 0

    def init(self, batch: int, channels: int, dtype: Any = jnp.float32) -> StateLayer:
        """An empty layer."""
        check_sizes(1, width=self.width, channels=channels)
        check_sizes(0, spare=self.spare)
        return _empty(batch, max(self.width - 1, 1) + self.spare, (channels,), dtype, self.spare)


@final
@dataclasses.dataclass(frozen=True)
class Recurrent:
    """The cache for `recur`, which keeps its state.

    It keeps `spare` earlier ones, so that `kv.crop` can take back as many tokens.
    """

    spare: int = 0

    def init(self, batch: int, shape: tuple[int, ...], dtype: Any = jnp.float32) -> StateLayer:
        """An empty layer, for a state of `shape` in each row."""
        check_sizes(0, spare=self.spare)
        return _empty(batch, 1 + self.spare, shape, dtype, self.spare)


def convolve(
    layer: StateLayer | None, x: jax.Array, weight: jax.Array, positions: jax.Array | Step
) -> tuple[jax.Array, Any]:
    """A causal, depthwise convolution of `x`, `[batch, tokens, channels]`, and the new layer.

    `weight` is `[channels, width]`, with the current token's last, as in torch.

    >>> layer = Convolution(width=2).init(batch=1, channels=1)
    >>> _, layer = convolve(layer, jnp.ones((1, 1, 1)), jnp.ones((1, 2)), jnp.array([[0]]))
    >>> convolve(layer, jnp.ones((1, 1, 1)), jnp.ones((1, 2)), jnp.array([[1]]))[0].item()
    2.0
    """
    now, x, (channels, width) = step(positions), jnp.asarray(x), weight.shape
    if x.shape != (*now.positions.shape, channels):
        raise ValueError(f"x is {x.shape}, not [batch, tokens] of the positions and {channels}")
    taps, layer = delayed(layer, x, width, now)
    out = jnp.asarray(sum(tap * weight[:, width - 1 - back] for back, tap in enumerate(taps)))
    return out if layer is None else with_faults_shown(out, layer), layer


def delayed(
    layer: StateLayer | None, x: jax.Array, width: int, now: Step
) -> tuple[list[jax.Array], Any]:
    """`x` as it was 0 to `width - 1` tokens ago, with zeros before position 0, and the layer."""
    shape = x.shape[0], max(width - 1, 1) + (layer.spare if layer else 0), x.shape[2]
    if layer is not None and layer.history.shape != shape:
        raise ValueError(f"the layer holds {layer.history.shape}, and this call needs {shape}")
    past = jnp.zeros(shape, x.dtype) if layer is None else layer.history.astype(x.dtype)
    # The real tokens close ranks behind the past ones.
    is_real = now.positions >= 0
    places = jnp.where(is_real, shape[1] - 1 + jnp.cumsum(is_real, axis=1), -1)
    rows = jnp.arange(shape[0])[:, None]
    line = jnp.concatenate([past, jnp.zeros_like(x)], axis=1).at[rows, places].set(x, **DROP)
    taps = [
        jnp.where((now.positions >= back)[..., None], _along_rows(line, places - back), 0)
        for back in range(width)
    ]
    kept = now.counts[:, None] + jnp.arange(shape[1])
    return taps, layer and layer.advanced(_along_rows(line, kept), now)


def recur(
    layer: StateLayer | None,
    update: Callable[[jax.Array, Any], tuple[jax.Array, Any]],
    initial: jax.Array,
    inputs: Any,
    positions: jax.Array | Step,
) -> tuple[Any, Any]:
    """Runs `state, y = update(state, x)` along the tokens. Returns every `y`, and the new layer.

    Args:
        initial: The state at position 0: `[batch, ...]`.
        inputs: A pytree of `[batch, tokens, ...]`. `update` gets one token of it, for all rows.

    >>> add = lambda total, x: (total + x, total + x)
    >>> recur(None, add, jnp.zeros(1), jnp.ones((1, 4)), jnp.array([[-1, 0, 1, 0]]))[0].tolist()
    [[0.0, 1.0, 2.0, 1.0]]
    """
    now = step(positions)
    history = initial[:, None] if layer is None else layer.history.astype(initial.dtype)
    if history[:, 0].shape != initial.shape:
        raise ValueError(f"the layer holds states of {history[:, 0].shape}, not {initial.shape}")

    def advance(history: jax.Array, token: Any) -> tuple[jax.Array, Any]:
        x, position = token
        state, y = update(_where(position == 0, initial, history[:, -1]), x)
        later = jnp.concatenate([history[:, 1:], state[:, None].astype(history.dtype)], axis=1)
        y = jax.tree.map(lambda part: _where(position >= 0, part, 0), y)
        return _where(position >= 0, later, history), y

    history, outputs = lax.scan(advance, history, _swap((inputs, now.positions)))
    if layer is None:
        return _swap(outputs), None
    layer = layer.advanced(history, now)
    return with_faults_shown(_swap(outputs), layer), layer


def _swap(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)


def _where(rows: jax.Array, a: jax.Array, b: Any) -> jax.Array:
    return jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b)


def _along_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[jnp.arange(x.shape[0])[:, None], index].get(mode="clip")
