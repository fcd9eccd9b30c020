"""The table of lowerings, and how one is called."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import torch

from interop.tensors.dtypes import numpy_dtype

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Lowering:
    """`fn` takes the operator's arguments as its schema orders them, and those keywords it names.

    Results are cast to the dtypes that torch gives. So are the first `casts` operands, which is
    torch's type promotion; if it `compares`, they take the dtype that they have in common.
    One that `is_users` must take each keyword to which a call gives another value than the default.
    """

    fn: Callable[..., Any]
    casts: int = 0
    compares: bool = False
    is_random: bool = False
    is_users: bool = False

    def keywords(self, offered: Iterable[str]) -> set[str]:
        """Those that `fn` takes, of `context` and the `offered`."""
        parameters = inspect.signature(self.fn).parameters.values()
        names = {x.name for x in parameters if x.kind is x.KEYWORD_ONLY}
        if self.is_users:
            takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
            own = {x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD}
            names |= {name for name in offered if takes_all or name in own}
        return names


class Context(NamedTuple):
    """What a lowering gets if it names the keyword `context`."""

    dtype: Any  # of the first result
    operands: Any  # the arguments as torch saw them, with their strides
    key: Any  # if it `is_random`


LOWERINGS: dict[Any, Lowering] = {}


def lowers(names: str, casts: int = 0, **options: bool) -> Callable[[F], F]:
    """Registers a function for each of `names`, which are `operator` or `operator.overload`."""

    def register(fn: F) -> F:
        for name in names.split():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            LOWERINGS[operator] = Lowering(fn, casts, **options)
        return fn

    return register


def jax_dtype(dtype: torch.dtype) -> Any:
    return jax.dtypes.canonicalize_dtype(numpy_dtype(dtype))


def cast(x: Any, dtype: Any) -> jax.Array:
    """A Python integer wraps, as in torch, unless it needs the 64 bits that JAX has turned off."""
    if type(x) is int and jnp.issubdtype(dtype, jnp.integer):
        if not jax.enable_x64.value and not -(1 << 31) <= x <= max(limits(dtype)[1], (1 << 31) - 1):
            raise OverflowError(f"the module uses the integer {x}, which needs jax_enable_x64")
        if jnp.dtype(dtype).itemsize < 4:
            x = jnp.asarray(x)
    return jnp.asarray(x, dtype)


def limits(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == jnp.bool_ else (-jnp.inf, jnp.inf)


def widened(dtype: Any) -> Any:
    """torch computes in fp32 on narrower floats, and rounds the result."""
    return (
        jnp.float32
        if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
        else dtype
    )


class Call:
    """One use of an operator, with all that can be known of it before there are arrays."""

    def __init__(self, operator: Any, lowering: Lowering, operands: Any, result: Any) -> None:
        """`operands` and `result` are torch's, real or fake."""
        self.lowering, self._operands = lowering, operands
        self._operator, self._arguments = operator, operator._schema.arguments
        self._keywords = lowering.keywords(x.name for x in self._arguments if x.kwarg_only)
        self._is_single = not isinstance(result, tuple | list)
        self._dtypes = [
            getattr(x, "dtype", None) for x in ([result] if self._is_single else result)
        ]
        self._common = (
            torch.result_type(*map(_stand_in, operands[:2])) if lowering.compares else None
        )

    def __call__(self, args: Any, kwargs: dict[str, Any], key: Any = None) -> Any:
        dtypes = [dtype and jax_dtype(dtype) for dtype in self._dtypes]
        positional, named = list(args), {}
        for argument in self._arguments[len(args) :]:
            value = kwargs.get(argument.name, argument.default_value)
            if not argument.kwarg_only:
                positional.append(value)
            elif argument.name in self._keywords:
                named[argument.name] = value
            elif self.lowering.is_users and _matters(argument, value):
                raise TypeError(
                    f"the function for {self._operator} in operators= must take {argument.name}="
                )
        if "context" in self._keywords:
            named["context"] = Context(dtypes[0], self._operands, key)
        for i, operand in enumerate(positional[: self.lowering.casts]):
            # A comparison rounds a number to the tensor's dtype first. Arithmetic does not.
            dtype = widened(dtypes[0]) if self._common is None else jax_dtype(self._common)
            positional[i] = None if operand is None else cast(operand, dtype)
        result = self.lowering.fn(*positional, **named)
        pairs = zip([result] if self._is_single else result, dtypes, strict=True)
        results = [x if x is None or dtype is None else cast(x, dtype) for x, dtype in pairs]
        return results[0] if self._is_single else results


def _matters(argument: Any, value: Any) -> bool:
    is_placement = argument.name in ("device", "layout", "memory_format", "pin_memory")
    return not is_placement and (isinstance(value, jax.Array) or value != argument.default_value)


def _stand_in(operand: Any) -> Any:
    """A number in place of a symbol, for `result_type`."""
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(operand), operand)
