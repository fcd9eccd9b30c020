"""`to_function`: a torch module as a pure function of its weights."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.tree_util import KeyPath, keystr
from torch.export import Dim

import interop.aten  # noqa: F401 (registers the lowerings)
from interop.aten.registry import LOWERINGS, Lowering, jax_dtype
from interop.functions import nesting
from interop.functions.program import Program
from interop.functions.state import State
from interop.tensors.convert import to_jax, to_torch
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.walk import flatten


@without_collecting()
def to_function(
    module: torch.nn.Module,
    *examples: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Collection[int] | Mapping[int | str, Collection[int]] = (),
    operators: Mapping[Any, Callable[..., Any]] | None = None,
) -> tuple["Function", dict[str, Any]]:
    """A torch module as a pure JAX function, and its weights.

    Returns `fn` and `weights`, such that `fn(weights, *inputs)` is `module(*inputs)`.

    Args:
        examples, kwargs: Inputs, nested or not, with the shapes and dtypes that `fn` will get.
        dynamic: The axes whose length may change: of all inputs, or by position or keyword.
        operators: For a torch operator, a JAX function of the same arguments.

    >>> fn, weights = to_function(torch.nn.Linear(3, 2), torch.ones(4, 3), dynamic=[0])
    >>> jax.grad(lambda w: fn(w, jnp.ones((5, 3))).sum())(weights)["bias"].tolist()
    [5.0, 5.0]
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"to_function takes a torch module, not a {type(module).__name__}")
    lowerings = dict(LOWERINGS)
    for operator, fn in (operators or {}).items():
        operator = getattr(operator, "_opoverload", operator)  # from torch.library.custom_op
        overloads = [getattr(operator, name) for name in getattr(operator, "overloads", list)()]
        lowerings |= dict.fromkeys(overloads or [operator], Lowering(fn, is_users=True))
    function = Function(module, (examples, dict(kwargs or {})), dynamic, lowerings)
    return function, function._state.weights()


class Function:
    """`fn(weights, *inputs, key=None, **keywords)`, for `jit`, `grad`, `vmap` and `jc.stream`.

    It returns the module's outputs. If the module changes buffers as it runs, it returns
    `(outputs, new_buffers)`. `key` is for a module that draws at random, as dropout does.

    Attributes:
        buffers: The names in `weights` that get no gradient, and that an optimizer must not decay.
    """

    def __init__(self, module: Any, inputs: Any, dynamic: Any, lowerings: Any) -> None:
        flatten(inputs, check=False)  # which refuses an object that hides arrays
        leaves = nesting.leaves_of(inputs)
        arrays = {path: x for path, x in leaves.items() if isinstance(x, nesting.ARRAYS)}
        _check_dynamic(dynamic, arrays)
        self._fixed = {path: x for path, x in leaves.items() if path not in arrays}
        self._state, self._lowerings = State(module), lowerings
        self._optional, self._added = _optional(module, inputs), _without_cache(module)
        self.buffers = self._state.buffers
        self._device = next((x.device for x in module.parameters() if not x.is_meta), "cpu")
        self._likes = {path: _as_example(x) for path, x in arrays.items()}
        self._axes = [_dynamic_axes(dynamic, *pair) for pair in self._likes.items()]
        self._inputs = nesting.with_leaves(inputs, {path: np.zeros(()) for path in arrays})
        shapes = [x.shape for x in self._likes.values()]
        self._first = self._export(shapes, frozenset(), Dim.DYNAMIC)
        self._programs = defaultdict(list, {frozenset[Any](): [self._first]})

    def __call__(self, weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        is_input = any(path[:2] == _KEY for path in (*self._likes, *self._fixed))
        key = None if is_input else kwargs.pop("key", None)
        omitted = self._optional.keys() - {*range(len(args)), *kwargs}
        inputs = self._checked(nesting.leaves_of((args, kwargs)), omitted)
        defaulted = frozenset(name for name in omitted if not self._optional[name])
        program = self._program([x.shape for x in inputs], defaulted)
        if key is None and program.is_random:
            raise TypeError("the module draws at random: give key=, or convert it after .eval()")
        outputs, changed = program(weights, inputs, key)
        if not (changed or self._first.changed):
            return outputs
        return outputs, {name: x.astype(weights.get(name, x).dtype) for name, x in changed.items()}

    def _program(self, shapes: list[tuple[int, ...]], defaulted: frozenset[Any]) -> Program:
        """Export assumes that no dynamic size is 0 or 1, so such a size needs another graph."""
        for program in self._programs[defaulted]:
            if not (program.sizes.misfit(shapes) or program.sizes.unmet(shapes)):
                return program
        pairs = zip(shapes, self._axes, strict=True)
        fault = self._first.sizes.misfit(shapes)
        if not fault and all(shape[axis] > 1 for shape, axes in pairs for axis in axes):
            fault = self._first.sizes.unmet(shapes)
        if fault:
            name, shape = _name(list(self._likes)[fault[0]]), shapes[fault[0]]
            raise ValueError(f"{name} is {shape}, and the function takes {fault[1]}: see dynamic=")
        self._programs[defaulted].append(program := self._export(shapes, defaulted, Dim.AUTO))
        return program

    def _export(self, shapes: list[Any], defaulted: frozenset[Any], kind: Any) -> Program:
        args = tuple(x for i, x in enumerate(self._inputs[0]) if i not in defaulted)
        kwargs = {name: x for name, x in self._inputs[1].items() if name not in defaulted}
        tensors, dynamic = {}, []
        for (path, like), shape, axes in zip(self._likes.items(), shapes, self._axes, strict=True):
            with torch.inference_mode(False):
                tensors[path] = torch.empty_permuted(
                    shape, like.dim_order(), dtype=like.dtype, device=self._device
                )
            dynamic.append({axis: kind for axis in axes if shape[axis] > 1})
        return Program(self._state, (args, self._added | kwargs), tensors, dynamic, self._lowerings)

    def _checked(self, leaves: dict[KeyPath, Any], omitted: Collection[Any]) -> list[jax.Array]:
        """The caller's arrays, which must be like the examples."""
        fixed = {path: x for path, x in self._fixed.items() if _argument(path) not in omitted}
        # An attribute may have stopped being a leaf when its container became a pytree.
        items = (path for path in fixed if not isinstance(path[-1], jax.tree_util.GetAttrKey))
        for path in (*self._likes, *items, *leaves):
            if path not in leaves or not (path in fixed or path in self._likes):
                raise TypeError(f"{_name(path)} is in only one of the examples and this call")
        for path, value in fixed.items():
            if isinstance(given := leaves.get(path, value), nesting.ARRAYS) or given != value:
                is_traced = isinstance(given, jax.core.Tracer)
                advice = "make it static under jit" if is_traced else "an array there could change"
                raise ValueError(
                    f"{_name(path)} was {value!r} in the examples, and is fixed at that: {advice}"
                )
        arrays = []
        for path, example in self._likes.items():
            given, dtype = leaves[path], jax_dtype(example.dtype)
            array = (
                jnp.asarray(given)
                if isinstance(given, jax.Array | int | float)
                else jnp.asarray(_from_outside(given, dtype))
            )
            if not jnp.can_cast(array.dtype, dtype, "same_kind") and not jnp.issubdtype(
                dtype, jnp.inexact
            ):
                raise TypeError(f"{_name(path)} is {array.dtype}, and its example was {dtype}")
            arrays.append(array.astype(dtype))
        return arrays


_KEY = (jax.tree_util.SequenceKey(1), jax.tree_util.DictKey("key"))
_UNKNOWN = object()


def _name(path: KeyPath) -> str:
    return f"input {keystr(path[1:])}"


def _from_outside(array: Any, dtype: Any) -> Any:
    array = np.asarray(array) if isinstance(array, np.generic) else array
    with jax.ensure_compile_time_eval():
        return to_jax(array, dtype if jnp.issubdtype(dtype, jnp.floating) else None)


def _as_example(array: Any) -> torch.Tensor:
    """A meta tensor, since tracing reads no values."""
    if isinstance(array, torch.Tensor):
        return torch.empty_like(array, device="meta")
    dtype = to_torch(np.zeros((), array.dtype)).dtype
    # JAX's integers are int32 only because int64 is turned off, and torch indexes by int64.
    return torch.empty(
        array.shape, dtype=torch.long if dtype == torch.int32 else dtype, device="meta"
    )


def _argument(path: KeyPath) -> Any:
    """The position or the keyword that a leaf is under."""
    return getattr(path[1], "idx", getattr(path[1], "key", None))


def _check_dynamic(dynamic: Any, paths: Collection[KeyPath]) -> None:
    names = list(dict.fromkeys(map(_argument, paths)))
    for name in dynamic if isinstance(dynamic, Mapping) else ():
        if name not in names:
            raise ValueError(f"dynamic= names {name!r}, and the examples' arrays are in {names}")
    for axes in dynamic.values() if isinstance(dynamic, Mapping) else [dynamic]:
        if not isinstance(axes, Collection) or not all(isinstance(x, Integral) for x in axes):
            raise TypeError(f"dynamic= takes lists of axes, as in [0] or {{0: [0]}}, not {axes!r}")


def _dynamic_axes(dynamic: Any, path: KeyPath, tensor: torch.Tensor) -> list[int]:
    if isinstance(dynamic, Mapping):
        dynamic = dynamic.get(_argument(path), ())
    axes = [axis % tensor.ndim for axis in dynamic if -tensor.ndim <= axis < tensor.ndim]
    if any(tensor.shape[axis] < 2 for axis in axes):
        raise ValueError(
            f"{_name(path)} is {tuple(tensor.shape)}: a dynamic axis needs an example of 2 or more"
        )
    return axes


def _without_cache(module: Any) -> dict[str, Any]:
    """By default a transformers model returns a cache, which is an object that changes."""
    names = inspect.signature(module.forward).parameters
    uses_cache = getattr(getattr(module, "config", None), "use_cache", False)
    return (
        {"use_cache": False} if uses_cache and ("use_cache" in names or "kwargs" in names) else {}
    )


def _optional(module: Any, inputs: Any) -> dict[Any, bool]:
    """For each argument that may be left out, whether the module would then run as it did."""
    parameters = inspect.signature(module.forward).parameters.values()
    known: dict[Any, Any] = dict(enumerate(x for x in parameters if x.kind < x.VAR_POSITIONAL))
    known |= {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    own: dict[Any, Any] = _without_cache(module)
    optional = {}
    for name, value in (*enumerate(inputs[0]), *inputs[1].items()):
        if not any(isinstance(x, nesting.ARRAYS) for x in nesting.leaves_of(value).values()):
            default = own.get(name, known[name].default if name in known else _UNKNOWN)
            is_same = type(default) is type(value) and default == value
            optional[name] = is_same or default is inspect.Parameter.empty
    return optional
