"""What the pipeline works on: a host function, its parameters, and named graphs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
from jax.extend.core import Var

from jaxcache.graph.graph import Graph
from jaxcache.transforms.axes import Places, Sizes
from jaxcache.transforms.parameters import Parameters


class Weight(Var):
    """An input of a graph that is the parameter of this `name`."""

    __slots__ = ("name",)

    def __init__(self, aval: Any, name: str) -> None:
        super().__init__(aval)
        self.name = name


class Argument(Var):
    """An input that is leaf `index` of the host's call or, with no index, the token's position."""

    __slots__ = "index", "is_positions", "places"

    def __init__(self, aval: Any, index: int | None, places: Places, is_positions: bool) -> None:
        super().__init__(aval)
        self.index, self.places, self.is_positions = index, places, is_positions


def is_narrowed(graph: Graph) -> bool:
    """Whether `graph` is that of one token, whose position is one of its inputs."""
    return any(isinstance(var, Argument) and var.index is None for var in graph.inputs)


class Signature(NamedTuple):
    """One call that the host makes of a graph."""

    function: Callable[..., Any]  # as it was before it was captured
    treedef: Any  # of its result
    places: tuple[Places, ...]  # of each leaf of that


class Factory(NamedTuple):
    """A model whose weights are not read until the graphs are ready for them.

    Attributes:
        build: Gives a `Module` whose parameters are `jax.ShapeDtypeStruct`s.
        load: Given those parameters, gives the real ones, in any tier.
    """

    build: Callable[[], "Module"]
    load: Callable[[Any], Any]


def whole(params: Any, graphs: Any, tokens: Any, positions: Any, **inputs: Any) -> Any:
    """The host of a model that is one graph."""
    return graphs["model"](params, tokens, positions, **inputs)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Module:
    """A model of which only the `graphs` are captured and rewritten. The rest stays Python.

    Attributes:
        host: `host(params, graphs, tokens, positions, **inputs)` gives the logits. It calls
            `graphs[name]` as it would the function of that name.
        params: Any pytree. From the export on, a dict of its arrays by their dotted paths.
        graphs: Functions by name. From the export on, a `Graph` for each call of one.
        inputs: An example of each of the host's `inputs`, with the batch as its first axis.
        eos_token_ids: The tokens that end a text.
        max_length: The most positions to be ready for. The pipeline may lower it.
    """

    host: Callable[..., Any]
    params: Any
    graphs: Mapping[str, Any]
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    eos_token_ids: tuple[int, ...] = ()
    max_length: int | None = None

    # The pipeline fills in the rest.
    _: dataclasses.KW_ONLY
    factory: Factory | None = None
    parameters: Parameters = dataclasses.field(default_factory=Parameters)
    signatures: Mapping[str, Signature] = dataclasses.field(default_factory=dict)
    sizes: Sizes = dataclasses.field(default_factory=lambda: Sizes(0, 0))
    shardings: Mapping[str, jax.sharding.Sharding] = dataclasses.field(default_factory=dict)
    pictures: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    step: Any = None
    init_cache: Any = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def move(self, mover: Callable[[Any], Any]) -> Self:
        """With `mover`, such as `jc.offload`, applied to the parameters and all constants."""
        graphs = {name: x for name, x in self.graphs.items() if isinstance(x, Graph)}
        params, moved = mover((self.params, [list(x.constants.values()) for x in graphs.values()]))
        for (name, graph), values in zip(graphs.items(), moved, strict=True):
            constants = dict(zip(graph.constants, values, strict=True))
            graphs[name] = dataclasses.replace(graph, constants=constants)
        return self.replace(params=params, graphs={**self.graphs, **graphs})

    def __repr__(self) -> str:
        return f"Module(graphs={list(self.graphs)}, max_length={self.max_length})"
