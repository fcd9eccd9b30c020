"""Capturing a module's graphs, at the greatest length that the model takes.

At that length every window is in the mask, and every branch on the length is the long one's.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxcache.graph.editing import Editor
from jaxcache.graph.graph import Graph, Node, aval_of, from_jaxpr
from jaxcache.transforms.axes import Sizes, sizes_in, token_places
from jaxcache.transforms.flow import Flow, counted_axes
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Argument, Module, Signature, Weight
from jaxcache.transforms.parameters import Parameters, is_array, spec_of
from jaxcache.transforms.refusals import DeployError, refusal

MAX_LENGTH = 1 << 17
# For a model that makes arrays as long as the text outside JAX: they really take memory.
MAX_LENGTH_WITH_CONSTANTS = 1 << 12


class _Capture(NamedTuple):
    host: Graph  # in which each call of a graph gives zeros
    graphs: dict[str, Graph]
    signatures: dict[str, Signature]
    sizes: Sizes

    def all_graphs(self) -> Iterator[Graph]:
        waiting = [self.host, *self.graphs.values()]
        while waiting:
            yield (graph := waiting.pop())
            waiting += {body: None for node in graph.nodes for body in node.bodies}

    def has_long_constants(self) -> bool:
        shapes = (aval_of(var).shape for graph in self.all_graphs() for var in graph.constants)
        return any(self.sizes.tokens in shape for shape in shapes)


def export(module: Module) -> tuple[Module, Info]:
    parameters = Parameters.of(module.params)
    module = module.replace(params=parameters.flat(module.params), parameters=parameters)
    own = {size for x in jax.tree.leaves((module.params, module.inputs)) for size in x.shape}
    sizes = Sizes(2, _prime(itertools.count(5), own))
    try:
        short = _capture(module, sizes)
    except DeployError:
        raise
    except Exception as error:
        raise DeployError(
            "the model must take params, and tokens and positions of any [batch, length], but for "
            f"{list(sizes)} it raises {type(error).__name__}: {error}"
        ) from error
    _refuse_python_loops(short)
    capture, max_length = _longest(module, short, own.union(*map(sizes_in, short.all_graphs())))
    _check_host(capture.host, capture.sizes)
    if capture.has_long_constants():  # They have no rows for later positions.
        max_length = min(max_length, capture.sizes.tokens)
    found = {"graphs": capture.graphs, "signatures": capture.signatures, "sizes": capture.sizes}
    info = Info(num_matches=len(capture.graphs), has_valid_shapes=True)
    return module.replace(**found, max_length=max_length), info


def _longest(module: Module, short: _Capture, own: set[int]) -> tuple[_Capture, int]:
    """A capture at a prime near the greatest length that the model takes, and that length."""

    @functools.cache
    def attempt(rows: int, tokens: int) -> _Capture | Exception:
        try:
            return _capture(module, Sizes(rows, tokens))
        except DeployError:
            raise
        except Exception as error:  # whatever the model raises for a text that is too long
            return error

    usual = MAX_LENGTH_WITH_CONSTANTS if short.has_long_constants() else MAX_LENGTH
    wanted, least = module.max_length or usual, short.sizes.tokens
    taken = own | {batch := _prime(itertools.count(11), own)}
    tokens = _prime(itertools.count(max(wanted, least)), taken)
    if isinstance(found := attempt(batch, tokens), _Capture):
        return found, wanted
    # A model that takes less has a table of that size, or else most likely asserts a power of two.
    limits = own | {wanted, *(1 << i for i in range(wanted.bit_length()))}
    for limit in sorted((x for x in limits if x <= wanted), reverse=True):
        found = attempt(batch, tokens := _prime(range(limit, least, -1), taken) or least)
        if isinstance(found, _Capture) and (
            limit <= tokens or isinstance(attempt(2, limit), _Capture)
        ):
            return found, limit
    cause = f"the model cannot be traced for {batch} rows of {tokens}: {found}"
    raise DeployError(cause) from (found if isinstance(found, Exception) else None)


def names_of_calls() -> Callable[[str], str]:
    """A graph that the host calls again is captured again, as `name#2`, with its own cache."""
    calls: Counter[str] = Counter()

    def name_of_next(name: str) -> str:
        calls[name] += 1
        return name if calls[name] == 1 else f"{name}#{calls[name]}"

    return name_of_next


def _check_host(host: Graph, sizes: Sizes) -> None:
    given = {var: sizes.places_in(aval_of(var).shape) for var in host.inputs}
    if fault := Flow(host, sizes, given).fault(of_rows=False):
        raise fault
    for node in host.nodes:
        if counted_axes(node, sizes):
            raise refusal(node, "the host counts the tokens itself: use `positions`")
    if any(token_places(sizes.places_in(aval_of(var).shape)) for var in host.constants):
        raise DeployError("the host makes a constant as long as the text: use `positions`")


def _capture(module: Module, sizes: Sizes) -> _Capture:
    graphs: dict[str, Graph] = {}
    signatures: dict[str, Signature] = {}

    def run(params: dict[str, Any], tokens: Any, positions: Any, inputs: Any) -> Any:
        weights, name_of_next = {id(x): name for name, x in params.items()}, names_of_calls()
        passed: list[Any] = []  # outputs too, so that what the host makes for a graph is checked

        def stand_in(name: str, /, *args: Any, **kwargs: Any) -> Any:
            function, name = module.graphs[name], name_of_next(name)
            call = function, (args, kwargs), weights, positions
            graphs[name], results = _trace(name, *call, sizes)
            leaves, treedef = jax.tree.flatten(results)
            places = tuple(_places(f"a result of {name!r}", x, sizes) for x in leaves)
            signatures[name] = Signature(function, treedef, places)
            passed.extend(filter(is_array, jax.tree.leaves((args, kwargs))))
            return jax.tree.map(jnp.zeros_like, results)

        stand_ins = {name: functools.partial(stand_in, name) for name in module.graphs}
        logits = module.host(module.parameters.tree(params), stand_ins, tokens, positions, **inputs)
        if not is_array(logits) or logits.ndim != 3 or logits.shape[:2] != sizes:
            found = getattr(logits, "shape", type(logits).__name__)
            raise DeployError(f"for tokens of {tuple(sizes)} the model gave {found}, not logits")
        return logits, passed

    ids = jax.ShapeDtypeStruct(sizes, jnp.int32)
    inputs = jax.tree.map(lambda x: _batched(x, sizes.batch), dict(module.inputs))
    jaxpr = jax.make_jaxpr(run)(jax.tree.map(spec_of, module.params), ids, ids, inputs)
    return _Capture(from_jaxpr(jaxpr, exact_lines=True), graphs, signatures, sizes)


def _trace(
    name: str, function: Any, call: Any, weights: Mapping[int, str], positions: Any, sizes: Sizes
) -> tuple[Graph, Any]:
    treedef: Any
    leaves, treedef = jax.tree.flatten(call)
    arrays = {id(x): (i, x) for i, x in enumerate(leaves) if is_array(x)}

    def flat(*values: Any) -> Any:
        given = dict(zip(arrays, values, strict=True))
        args, kwargs = treedef.unflatten([given.get(id(x), x) for x in leaves])
        return function(*args, **kwargs)

    specs = (spec_of(x) for _, x in arrays.values())
    jaxpr, results = jax.make_jaxpr(flat, return_shape=True)(*specs)
    graph = from_jaxpr(jaxpr, exact_lines=True)
    inputs: list[Var] = [
        Weight(var.aval, weights[id(x)])
        if id(x) in weights
        else Argument(var.aval, i, _places(f"an argument of {name!r}", x, sizes), x is positions)
        for var, (i, x) in zip(graph.inputs, arrays.values(), strict=True)
    ]
    editor = Editor(Graph(tuple(inputs), (), ()))
    outputs = editor.inline(graph, *inputs)
    return Graph(tuple(inputs), tuple(editor.nodes), outputs, editor.constants), results


def _places(what: str, array: Any, sizes: Sizes) -> Any:
    places = sizes.places_in(array.shape)
    is_plain = len(places) == sum(map(sizes.holds, array.shape)) == len({x[0] for x in places})
    if sizes.batch > 2 and not is_plain:  # The short trace's sizes may be the model's own too.
        raise DeployError(
            f"for tokens of {tuple(sizes)}, {what} is {array.shape}: it may have one axis for the "
            "batch and one for the tokens. Make masks inside the graph, from `positions`"
        )
    return places


def _batched(example: Any, rows: int) -> jax.ShapeDtypeStruct:
    shape = (rows, *example.shape[1:]) if example.ndim else ()
    return jax.ShapeDtypeStruct(shape, spec_of(example).dtype)


def _refuse_python_loops(short: _Capture) -> None:
    """At the full length, tracing one would never end."""
    tokens = short.sizes.tokens
    for graph in short.all_graphs():
        taken: dict[Any, set[int]] = {}
        for node in graph.nodes:
            for axis, rows in _rows_taken(node, tokens):
                (seen := taken.setdefault((node.inputs[0], axis), set())).update(rows)
                if len(seen) >= tokens - 1:
                    raise refusal(node, "a Python loop runs over the tokens: use `lax.scan`")


def _rows_taken(node: Node, tokens: int) -> Iterator[tuple[int, Any]]:
    if node.op == "unstack" and len(node.outputs) == tokens:
        yield node.params["axis"], range(tokens)
    if node.op == "slice":
        for axis, size in enumerate(aval_of(node.inputs[0]).shape):
            if size == tokens and aval_of(node.outputs[0]).shape[axis] == 1:
                yield axis, [node.params["start_indices"][axis]]


def _prime(numbers: Any, taken: set[int]) -> int:
    """The first prime of `numbers` that divides none of `taken`, or 0."""

    def is_free(n: int) -> bool:
        return all(n % k for k in range(2, math.isqrt(n) + 1)) and all(x % n for x in taken if x)

    return next(filter(is_free, numbers), 0)
