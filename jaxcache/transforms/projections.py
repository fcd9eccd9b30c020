"""Products with a weight, in one form, so that they can be fused, sharded and run fastest."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcache.graph.editing import Ancestry, Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.kv.products import project
from jaxcache.transforms import axes
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module, Weight


@dataclasses.dataclass(frozen=True)
class Projection:
    """The operation `x @ w`, where `w` is a parameter, or one layer of it, as a matrix."""

    layer: int | None
    split: int  # how many of the layer's axes are the matrix's rows
    is_input_first: bool
    operand_dtype: Any  # that the weight is cast to
    dtype: Any
    precision: Any
    cuts: tuple[int, ...] = ()  # between the results, if it stands for several projections

    def axis(self, *, of_output: bool) -> int:
        """The parameter's first axis of outputs, or of inputs."""
        return (self.layer is not None) + (self.split if of_output == self.is_input_first else 0)

    def matrix(self, weight: Any) -> Any:
        weight = weight if self.layer is None else lax.index_in_dim(weight, self.layer, 0, False)
        return weight.reshape(math.prod(weight.shape[: self.split]), -1)

    def __call__(self, x: jax.Array, weight: jax.Array) -> list[jax.Array]:
        y = _times(dataclasses.replace(self, layer=None), x, self.matrix(weight))
        return jnp.split(y, self.cuts, axis=-1) if self.cuts else [y]


@functools.partial(jax.jit, static_argnums=0)
def _times(how: Projection, x: jax.Array, matrix: jax.Array) -> jax.Array:
    def plain(x: jax.Array, matrix: jax.Array, dtype: Any = how.dtype) -> jax.Array:
        pattern = "...k,kn->...n" if how.is_input_first else "...k,nk->...n"
        options = {"precision": how.precision, "preferred_element_type": dtype}
        return jnp.einsum(pattern, x, matrix.astype(how.operand_dtype), **options)

    def on_cpu(x: jax.Array, matrix: jax.Array) -> jax.Array:
        if how.is_input_first:  # Without a wide result, XLA would widen the whole matrix.
            y = plain(x.reshape(-1, len(matrix)), matrix, jnp.promote_types(how.dtype, jnp.float32))
            return y.reshape(*x.shape[:-1], -1).astype(how.dtype)
        # One row is multiplied by 16-bit weights in fp32, with no wide copy of them.
        is_widened = x.size == x.shape[-1] and how.operand_dtype == jnp.float32
        if not (is_widened and matrix.dtype.itemsize == 2):
            matrix = matrix.astype(how.operand_dtype)
            matrix = matrix.astype(jnp.promote_types(x.dtype, how.operand_dtype))
        return project(x, matrix).astype(how.dtype)

    return lax.platform_dependent(x, matrix, cpu=on_cpu, default=plain)


def match_projections(graph: Graph, module: Module) -> tuple[Graph, Info]:
    ancestry = Ancestry(graph)

    def match(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "dot_general" or node.params["dimension_numbers"][1][0]:
            return None
        return _with_weight(editor, node, 1, ancestry) or _with_weight(editor, node, 0, ancestry)

    graph, count = rewrite(graph, match)
    return graph, Info.of(count)


def _with_weight(
    editor: Editor, node: Node, side: int, ancestry: Ancestry
) -> Sequence[Atom] | None:
    summed, x, view = node.params["dimension_numbers"][0], node.inputs[1 - side], node.inputs[side]
    operand, result = aval_of(view), aval_of(node.outputs[0])
    free = axes.others(operand.ndim, summed[side])
    inputs, outputs = (math.prod(operand.shape[i] for i in own) for own in (summed[side], free))
    order, dtypes = [*summed[side], *free], {operand.dtype}
    while (maker := ancestry.maker(view)) and maker.op in ("transpose", "convert_element_type"):
        order = [axes.order_of(maker)[axis] for axis in order]
        dtypes.add(aval_of(view).dtype)
        view = maker.inputs[0]
    # The axes that are summed may be in any order, if those of `x` are put in the same.
    pairs = sorted(zip(order, summed[1 - side], strict=False))
    of_weight, of_x, kept = [a for a, _ in pairs], [b for _, b in pairs], order[len(pairs) :]
    is_input_first = of_weight + kept == sorted(order)
    weight, layer = _parameter(view, ancestry, dtypes)
    if weight is None or not (is_input_first or kept + of_weight == sorted(order)):
        return None
    shape, rows = aval_of(weight).shape[layer is not None :], inputs if is_input_first else outputs
    splits = [i for i in range(1, len(shape)) if math.prod(shape[:i]) == rows]
    kinds = (operand.dtype, result.dtype, aval_of(x).dtype, aval_of(weight).dtype)
    if not splits or len(dtypes) > 1 or not all(jnp.issubdtype(t, jnp.floating) for t in kinds):
        return None
    precision = node.params["precision"]
    how = Projection(layer, splits[0], is_input_first, operand.dtype, result.dtype, precision)

    lead = axes.others(aval_of(x).ndim, of_x)
    sizes, wide = [aval_of(x).shape[i] for i in lead], [operand.shape[i] for i in free]
    if of_x != [len(lead)]:
        (x,) = editor.call(lambda x: x.transpose(*lead, *of_x).reshape(*sizes, inputs), x)
    out = editor.custom("projection", how, (x, weight), [result.update(shape=(*sizes, outputs))])
    if side == 1 and len(wide) == 1:
        return out
    ends = (
        range(len(sizes), result.ndim),
        range(len(wide)) if side == 0 else range(len(sizes), result.ndim),
    )
    return editor.call(lambda y: jnp.moveaxis(y.reshape(*sizes, *wide), *ends), *out)


def _parameter(
    view: Atom, ancestry: Ancestry, dtypes: set[Any]
) -> tuple[Weight | None, int | None]:
    """The weight, and the layer of it, whose elements are those of `view` in the same order."""
    layer = None
    while (node := ancestry.maker(view)) is not None and layer is None:
        if node.op == "unstack" and node.params["axis"] == 0:
            layer = node.outputs.index(view)
        elif node.op == "slice" and aval_of(view).shape == (1, *aval_of(node.inputs[0]).shape[1:]):
            layer = node.params["start_indices"][0]
        elif node.op == "convert_element_type":
            dtypes.add(aval_of(view).dtype)
        elif not _keeps_order(node):
            return None, None
        view = node.inputs[0]
    if node := ancestry.maker(view, "convert_element_type"):
        dtypes.add(aval_of(view).dtype)
        view = node.inputs[0]
    return (view, layer) if isinstance(view, Weight) else (None, None)


def _keeps_order(node: Node) -> bool:
    if node.op not in ("broadcast_in_dim", "reshape", "squeeze") or axes.reorders(node):
        return False
    return aval_of(node.inputs[0]).size == aval_of(node.outputs[0]).size
