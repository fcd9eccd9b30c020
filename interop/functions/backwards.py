"""A `torch.autograd.Function` keeps its own `backward`, which is traced when JAX asks for it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import _get_current_function_mode_stack
from torch.types import Number
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.checkpoint import CheckpointFunction

from interop.aten.registry import Lowering
from interop.functions.grad_mode import GradMode, has_gradients, is_inexact

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
Tensors = Sequence[torch.Tensor]
# Runs a function of tensors on arrays, for which they have the given torch dtypes.
Runner = Callable[[Callable[..., Any], Sequence[jax.Array], Sequence[torch.dtype]], Any]


@torch.library.custom_op("jaxcache::with_backward", mutates_args=())
def _with_backward(
    outputs: Tensors, inputs: Tensors, saved: Tensors, sizes: Sequence[Number], number: int
) -> list[torch.Tensor]:
    return [x.clone() for x in outputs]


_with_backward.register_fake(lambda outputs, *_: [torch.empty_like(x) for x in outputs])
_WITH_BACKWARD = torch.ops.jaxcache.with_backward.default


class Backwards:
    """The uses of custom functions in one graph."""

    def __init__(self, runner: Runner) -> None:
        self._uses: list[_Use] = []
        self.lowerings = {
            _WITH_BACKWARD: Lowering(lambda *args: self._uses[args[-1]].lower(runner, *args[:-1]))
        }

    @contextlib.contextmanager
    def recorded(self, mode: GradMode) -> Iterator[None]:
        """No mode is told of `Function.apply`, so this takes the place of what it inherits."""
        owner: Any = _SingleLevelFunction

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            if kind is BackwardHookFunction or mode not in _get_current_function_mode_stack():
                inherited: Any = super(owner, kind)
                return inherited.apply(*args, **kwargs)
            if kind is CheckpointFunction:
                return args[0](*args[2:], **kwargs)
            return self._apply(kind, args, kwargs)

        owner.apply = classmethod(apply)
        try:
            yield
        finally:
            del owner.apply

    def _apply(self, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context: Any = FunctionCtx()
        context.needs_input_grad = tuple(map(is_inexact, args))
        context.to_save = context.dirty_tensors = context.non_differentiable = ()
        context.materialize_grads = True
        with torch.no_grad():
            if kind.setup_context is _SingleLevelFunction.setup_context:
                result = kind.forward(context, *args, **kwargs)
            else:
                kind.setup_context(context, args, result := kind.forward(*args, **kwargs))
        outputs = list(result) if isinstance(result, tuple) else [result]
        if not has_gradients():
            return result
        dirty = vars(context).pop("dirty_tensors")
        use = _Use(kind, context, args, outputs)
        if not (use.inputs and use.outputs):
            return result
        self._uses.append(use)
        attached = _WITH_BACKWARD(*use.operands, len(self._uses) - 1)
        for i, new in zip(use.outputs, attached, strict=True):
            outputs[i] = outputs[i].copy_(new) if _find(outputs[i], dirty) >= 0 else new
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class _Use:
    """One call of `apply`. `inputs` and `outputs` are the places of those that have gradients."""

    def __init__(self, kind: Any, context: Any, args: Any, results: list[Any]) -> None:
        self._kind, constant = kind, vars(context).pop("non_differentiable")
        self.inputs = [i for i, x in enumerate(args) if is_inexact(x)]
        self.outputs = [
            i for i, x in enumerate(results) if is_inexact(x) and _find(x, constant) < 0
        ]
        inputs, outputs = [args[i] for i in self.inputs], [results[i] for i in self.outputs]
        # `backward` gets zeros for the other tensors among the results.
        others = {i: x for i, x in enumerate(results) if i not in self.outputs}
        state = vars(context), {i: x if torch.is_tensor(x) else None for i, x in others.items()}
        state = tree_map(lambda x: tuple(x) if isinstance(x, torch.Size) else x, state)
        self._leaves, self._structure = tree_flatten(state)
        saved = [x for x in self._leaves if torch.is_tensor(x)]
        self.operands = outputs, inputs, saved, [x for x in self._leaves if isinstance(x, _SYMBOLS)]
        self._saved_outputs = [_find(x, outputs) for x in saved]
        self._dtypes = [x.dtype for x in (*outputs, *saved)]

    def lower(self, runner: Runner, outputs: Any, inputs: Any, saved: Any, sizes: Any) -> Any:
        shapes, dtypes = [x.shape for x in inputs], [x.dtype for x in inputs]

        @jax.custom_vjp
        def attach(outputs: Any, inputs: Any, saved: Any) -> Any:
            return outputs

        def forward(outputs: Any, inputs: Any, saved: Any) -> Any:
            outputs = attach(outputs, inputs, saved)  # for a second derivative
            pairs = zip(self._saved_outputs, saved, strict=True)
            return outputs, [x if i < 0 else outputs[i] for i, x in pairs]

        def backward(saved: Any, cotangents: Any) -> Any:
            # The two frameworks' complex gradients are each other's conjugates.
            arrays = [*(x.conj() for x in cotangents), *saved]
            try:
                found = runner(
                    functools.partial(self._backward, shapes, sizes), arrays, self._dtypes
                )
            except Exception as error:
                raise NotImplementedError(
                    f"the backward of {self._kind.__name__} cannot be traced: {error}"
                ) from error
            pairs = zip(found, dtypes, strict=True)
            return None, [x if x is None else x.conj().astype(dtype) for x, dtype in pairs], None

        attach.defvjp(forward, backward)
        return attach(outputs, inputs, saved)

    def _backward(self, shapes: Any, sizes: Any, *tensors: torch.Tensor) -> list[Any]:
        saved, sizes = iter(tensors[len(self.outputs) :]), iter(sizes)
        state, others = self._structure.unflatten(
            next(saved) if torch.is_tensor(x) else next(sizes) if isinstance(x, _SYMBOLS) else x
            for x in self._leaves
        )
        context: Any = FunctionCtx()
        vars(context).update(state, saved_tensors=state["to_save"])
        given: dict[int, Any] = dict(zip(self.outputs, tensors, strict=False))
        for i, x in others.items():
            given[i] = torch.zeros_like(x) if x is not None and context.materialize_grads else None
        has_vjp = self._kind.vjp is not torch.autograd.Function.vjp
        backward = self._kind.vjp if has_vjp else self._kind.backward
        found = backward(context, *(given[i] for i in sorted(given)))
        found = [(found if isinstance(found, tuple) else (found,))[i] for i in self.inputs]
        return [x if x is None else x.sum_to_size(s) for x, s in zip(found, shapes, strict=True)]


def _find(x: Any, tensors: Tensors) -> int:
    return next((i for i, other in enumerate(tensors) if x is other), -1)
