"""`init`: making state that would not fit on the device."""

from collections.abc import Callable
from typing import Any

import jax

from jaxcache.memory.sizes import Size, parse_size
from jaxcache.memory.spill import Directory
from jaxcache.memory.tiers import in_tier
from jaxcache.memory.values import Parking, check_parking
from jaxcache.streaming import budgets
from jaxcache.streaming.arguments import Arguments
from jaxcache.streaming.compiler import Compiler
from jaxcache.streaming.plan import BudgetError
from jaxcache.streaming.roles import Role
from jaxcache.streaming.stream import Stream

_LEAST_BYTES = 64 << 20  # Less would save nothing that matters, and take more stages.


def init(
    fn: Callable[..., Any],
    *args: Any,
    to: Parking = "host",
    device_memory: Size | None = None,
    out_shardings: Any = None,
    directory: Directory = None,
) -> Any:
    """`fn(*args)`, built piece by piece on the device, with every array on the host or on disk.

    Args:
        fn: Any function that `stream` takes. `args` may lie in any tier.
        to: The tier for the result.
        device_memory: By default, a sixteenth of the result besides the arguments that are there,
            or the least that will do.
        out_shardings: As in `jax.jit`. By default, an array whose path ends with a sharded
            argument's, and that has its shape, is sharded as that one is.
        directory: Where spill files go.

    >>> import jax.numpy as jnp, jaxcache as jc, optax
    >>> state = jc.init(optax.adam(1e-3).init, {"w": jnp.ones((512, 512))}, to="disk")
    >>> state[0].mu
    {'w': Stored(float32[512, 512], tier='disk')}
    """
    check_parking(to)
    nothing = Role((), ())
    arguments = Arguments.of(args, {}, nothing)

    def compiler(budget: int | None, shardings: Any) -> Compiler:
        return Compiler(fn, budget, None, nothing, nothing, shardings, {}, directory, to)

    chosen = compiler(None, out_shardings)
    trace = chosen.trace(arguments)
    result = trace.result_tree.unflatten(trace.jaxpr.out_avals[: trace.result_tree.num_leaves])
    if out_shardings is None and arguments.replicated.num_devices > 1:
        chosen = compiler(None, _shardings_by_path(result, arguments))
    if device_memory is not None:
        chosen.device_memory = parse_size(device_memory)
        return Stream(chosen, nothing)(*args)
    total = sum(aval.size * aval.dtype.itemsize for aval in jax.tree.leaves(result))
    chosen.device_memory = budgets.held(arguments, "device") + max(total // 16, _LEAST_BYTES)
    while True:
        try:
            return Stream(chosen, nothing)(*args)
        except BudgetError as error:
            if error.minimum <= chosen.device_memory:
                raise
            chosen.device_memory = error.minimum


def _shardings_by_path(result: Any, arguments: Arguments) -> Any:
    known = {}
    paths = (path for path, _ in jax.tree.leaves_with_path(arguments.tree))
    for path, spec in zip(paths, arguments.specs, strict=True):
        if spec.sharding is not None and spec.sharding.num_devices > 1:
            known[_names(path[2:]), spec.shape] = in_tier(spec.sharding, "device")

    def sharding(path: Any, aval: Any) -> Any:
        if any(aval.sharding.spec):  # it is part of the type
            return None
        names = _names(path)
        keys = ((names[first:], aval.shape) for first in range(len(names) + 1))
        return next((known[key] for key in keys if key in known), None)

    return jax.tree.map_with_path(sharding, result)


def _names(path: Any) -> tuple[str, ...]:
    # An optimizer's state holds by key what an NNX model holds by attribute.
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
