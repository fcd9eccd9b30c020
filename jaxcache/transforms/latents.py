"""Latent attention: where keys and values are projections of one narrow value, that is stored.

The projections move to the queries and the output, as in DeepSeek-V2 (arXiv:2405.04434).
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.kv.products import product
from jaxcache.transforms.evaluation import Evaluator
from jaxcache.transforms.heads import Attend
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.origins import Origins


class _Expansion(NamedTuple):
    """The `dims` of each head are its share of result `part` of a projection, from `start` on."""

    node: Node
    part: int
    dims: np.ndarray
    start: int

    def matrices(self, weight: Any, heads: int) -> Any:
        """`[heads, dims, rank]`."""
        how = self.node.params["operation"]
        matrix = how.matrix(weight).T if how.is_input_first else how.matrix(weight)
        matrix = jnp.split(matrix, how.cuts)[self.part]
        return matrix.reshape(heads, -1, matrix.shape[1])[:, self.start :][:, : len(self.dims)]


def absorb_latents(graph: Graph, module: Module) -> tuple[Graph, Info]:
    evaluate, readers = Evaluator(graph), Counter(x for node in graph.nodes for x in node.reads)

    def absorb(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "attend":
            return None
        (q, k, v), origins = node.inputs, Origins(evaluate)
        numbers = origins(k)
        keys, values = (_expansion(x, origins, evaluate) for x in (numbers, origins(v)))
        if keys is None or values is None or keys.node.inputs[0] is not values.node.inputs[0]:
            return None
        attend: Attend = node.params["operation"]
        (heads, key_dim, value_dim), latent = attend.sizes, keys.node.inputs[0]
        rank, shared = aval_of(latent).shape[-1], np.setdiff1d(np.arange(key_dim), keys.dims)
        projections = {keys.node, values.node}
        if not (
            heads == aval_of(q).shape[0]
            and len(values.dims) == value_dim
            and (numbers[:, shared] == numbers[:1, shared]).all()
            and rank + len(shared) < heads * (key_dim + value_dim)
            # Keys and values are all that is made of it. A layer's input also makes the queries.
            and readers[latent] == len(projections)  # type: ignore[index]
            and sum(aval_of(var).size for x in projections for var in x.outputs)
            == heads * (len(keys.dims) + value_dim)
        ):
            return None

        def before(q: Any, k: Any, latent: Any, weight: Any) -> Any:
            absorbed = product("hd,hdr->hr", q[:, keys.dims], keys.matrices(weight, heads))
            # A cache's keys cannot be empty.
            q, k = (x[:, shared] if len(shared) else jnp.zeros_like(x[:, :1]) for x in (q, k[:1]))
            return jnp.concatenate([absorbed, q], axis=1), k, latent.reshape(1, -1).astype(k.dtype)

        def after(out: Any, weight: Any) -> Any:
            return product("hr,hdr->hd", out, values.matrices(weight, heads)).astype(out.dtype)

        inputs = editor.call(before, q, k, *keys.node.inputs)
        attend = dataclasses.replace(attend, sizes=(1, len(shared) or 1, rank), is_latent=True)
        out = editor.custom("attend", attend, inputs, [aval_of(q).update(shape=(heads, rank))])
        return editor.call(after, *out, values.node.inputs[1])

    graph, count = rewrite(graph, absorb)
    return graph, Info.of(count)


def _expansion(numbers: np.ndarray, origins: Origins, evaluate: Evaluator) -> _Expansion | None:
    for source, span in origins.sources.items():
        node = evaluate.ancestry.maker(source, "projection")
        dims = np.flatnonzero(((span.start <= numbers) & (numbers < span.stop)).all(axis=0))
        if node and len(dims) and len(span) == aval_of(source).shape[-1]:
            columns = numbers[:, dims].astype(int) - span.start
            share, start = len(span) // len(numbers), int(columns[0, 0])
            wanted = np.arange(len(numbers))[:, None] * share + start + np.arange(len(dims))
            if len(span) == share * len(numbers) and (columns == wanted).all():
                return _Expansion(node, node.outputs.index(source), dims, start)
    return None
