"""`to_function`: a torch module as a pure function of its weights."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.tree_util import KeyPath, keystr
from torch.export.graph_signature import InputKind, OutputKind

import interop.aten  # noqa: F401 (registers the lowerings)
from interop.aten.registry import LOWERINGS, Lowering, jax_dtype
from interop.functions import nesting
from interop.functions.exporting import STOP_GRADIENT, export
from interop.functions.interpreter import Interpreter
from interop.functions.sizes import Sizes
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
    """`fn` and `weights`, such that `fn(weights, *inputs)` is `module(*inputs)` in JAX.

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
    lowerings = LOWERINGS | {STOP_GRADIENT: Lowering(jax.lax.stop_gradient)}
    for operator, fn in (operators or {}).items():
        operator = getattr(operator, "_opoverload", operator)  # from torch.library.custom_op
        overloads = [getattr(operator, name) for name in getattr(operator, "overloads", list)()]
        lowerings |= dict.fromkeys(overloads or [operator], Lowering(fn))
    function = Function(module, (examples, dict(kwargs or {})), dynamic, lowerings)
    return function, function._state.weights(function._counters)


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
        self._fixed = {path: x for path, x in leaves.items() if path not in arrays}
        self._paths, self._state = list(arrays), State(module)
        self.buffers = self._state.buffers
        device = next((x.device for x in module.parameters() if not x.is_meta), "cpu")

        def call(*tensors: torch.Tensor) -> Any:
            args, kwargs = nesting.with_leaves(inputs, dict(zip(arrays, tensors, strict=True)))
            outputs = module(*args, **_without_cache(module) | kwargs)
            results, self._outputs = flatten(outputs, check=False)
            return tuple(results)

        tensors = [_as_example(x, device) for x in arrays.values()]
        axes = [_dynamic_axes(dynamic, *pair) for pair in zip(arrays, tensors, strict=True)]
        program = export(module, call, tensors, axes, lowerings)
        self._interpreter = Interpreter(program.graph_module, lowerings)
        if missing := self._interpreter.missing:
            lines = (f"  {name}: {'; '.join(places)}" for name, places in missing.items())
            advice = "these operators have no lowering. Give one for each in operators="
            raise NotImplementedError("\n".join([advice, *lines]))
        self._read_signature(program)
        outputs = self._outputs.build([np.zeros(()) for _ in self._outputs.arrays])
        nesting.register_containers((inputs, outputs))
        self._run = jax.jit(self._run_flat)

    def _read_signature(self, program: Any) -> None:
        """Sorts the graph's inputs into weights, constants and the caller's own."""
        nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
        self._weights: dict[str, int] = {}
        self._constants: dict[int, Any] = {}
        self._examples: dict[int, Any] = {}
        for i, (node, spec) in enumerate(
            zip(nodes, program.graph_signature.input_specs, strict=True)
        ):
            path = (spec.target or "").removeprefix("module.")
            if spec.kind == InputKind.USER_INPUT:
                self._examples[i] = node.meta["val"]
            elif not node.users:
                self._constants[i] = None
            elif path in self._state.names:
                self._weights[path] = i
            elif spec.kind == InputKind.BUFFER:
                self._constants[i] = self._state.computed(path)
            else:
                self._constants[i] = to_jax(program.constants[spec.target])
        self._sizes = Sizes(list(self._examples.values()), program.range_constraints)
        specs = program.graph_signature.output_specs
        self._results = [i for i, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
        changed = {
            spec.target.removeprefix("module."): i
            for i, spec in enumerate(specs)
            if spec.kind
            not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)
        }
        if unsaved := [path for path in changed if path not in self._state.names]:
            raise ValueError(f"the module changes {unsaved[0]!r}, which is not in its state_dict")
        self._changed = {self._state.names[path][0]: i for path, i in changed.items()}
        self._counters = set(filter(self._state.is_counter, self.buffers))

    def __call__(self, weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        is_input = any(path[:2] == _KEY for path in (*self._paths, *self._fixed))
        key = None if is_input else kwargs.pop("key", None)
        if key is None and self._interpreter.is_random:
            raise TypeError("the module draws at random: give key=, or convert it after .eval()")
        inputs = self._checked(nesting.leaves_of((args, kwargs)))
        key = key if self._interpreter.is_random else None
        results = self._run(self._state.take(weights, self._weights), inputs, key)
        outputs = self._outputs.build([results[i] for i in self._results])
        if not self._changed:
            return outputs
        like = {name: weights.get(name, results[i]).dtype for name, i in self._changed.items()}
        return outputs, {name: results[i].astype(like[name]) for name, i in self._changed.items()}

    def _run_flat(self, weights: list[Any], inputs: list[Any], key: Any) -> list[Any]:
        values = self._constants | dict(
            zip((*self._weights.values(), *self._examples), (*weights, *inputs), strict=True)
        )
        return self._interpreter([values[i] for i in range(len(values))], key)

    def _checked(self, leaves: dict[KeyPath, Any]) -> list[jax.Array]:
        """The caller's arrays, which must be like the examples."""
        for path in (*self._paths, *leaves):
            if path not in leaves or not (path in self._fixed or path in self._paths):
                raise TypeError(f"{_name(path)} is in only one of the examples and this call")
        for path, value in self._fixed.items():
            if isinstance(given := leaves.get(path, value), nesting.ARRAYS) or given != value:
                raise ValueError(
                    f"{_name(path)} was {value!r} in the examples, and is fixed at that"
                )
        arrays = []
        for path, example in zip(self._paths, self._examples.values(), strict=True):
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
        if fault := self._sizes.fault([array.shape for array in arrays]):
            name, shape = _name(self._paths[fault[0]]), arrays[fault[0]].shape
            raise ValueError(f"{name} is {shape}, and the function takes {fault[1]}: see dynamic=")
        return arrays


_KEY = (jax.tree_util.SequenceKey(1), jax.tree_util.DictKey("key"))


def _name(path: KeyPath) -> str:
    return f"input {keystr(path[1:])}"


def _from_outside(array: Any, dtype: Any) -> Any:
    array = np.asarray(array) if isinstance(array, np.generic) else array
    with jax.ensure_compile_time_eval():
        return to_jax(array, dtype if jnp.issubdtype(dtype, jnp.floating) else None)


def _as_example(array: Any, device: Any) -> torch.Tensor:
    """A tensor of its own, since export would take two that share memory for one input."""
    if isinstance(array, jax.ShapeDtypeStruct):
        array = np.zeros(array.shape, array.dtype)
    if isinstance(array, torch.Tensor) and array.is_meta:
        return torch.zeros_like(array, device=device)
    tensor = to_torch(np.asarray(array) if isinstance(array, np.generic) else array).to(device)
    # JAX's integers are int32 only because int64 is turned off, and torch indexes by int64.
    is_narrowed = tensor.dtype == torch.int32 and not isinstance(array, torch.Tensor)
    return tensor.long() if is_narrowed else tensor.contiguous()


def _dynamic_axes(dynamic: Any, path: KeyPath, tensor: torch.Tensor) -> list[int]:
    if isinstance(dynamic, Mapping):
        dynamic = dynamic.get(getattr(path[1], "idx", getattr(path[1], "key", None)), ())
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
