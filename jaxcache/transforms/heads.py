"""Replacing an attention by `kv.attend`, with the heads that were repeated stored once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcache import kv
from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Atom, Graph, Node, aval_of
from jaxcache.transforms.attention import Attention
from jaxcache.transforms.evaluation import Evaluator
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module
from jaxcache.transforms.origins import Origins
from jaxcache.transforms.stateful import Level, Stateful


@dataclasses.dataclass(frozen=True)
class Attend(Stateful):
    """Takes `q`, `k` and `v`, which for one token are `[heads, dim]`."""

    mask: kv.masks.Mask
    scale: float
    cap: float | None
    sizes: tuple[int, int, int]  # key heads, and the widths of a key and of a value
    dtype: Any
    is_latent: bool = False
    levels = (Level.TOKEN,) * 3

    def init(self, batch: int, max_length: int, kind: Any) -> Any:
        heads, key_dim, value_dim = self.sizes
        kind = kv.kind_for(self.mask, None if isinstance(kind, kv.Recurrent) else kind)
        return kind.init(batch, max_length, heads, key_dim, self.dtype, value_dim=value_dim)

    @functools.partial(jax.jit, static_argnums=0)  # so that the layers are traced once between them
    def __call__(self, layer: Any, step: kv.Step, q: Any, k: Any, v: Any) -> Any:
        settings = self.mask, self.scale, self.cap
        out, layer = kv.attend(layer, q, k, v, step, *settings, latent=self.is_latent)
        return [out], layer


def insert_attention(graph: Graph, module: Module) -> tuple[Graph, Info]:
    evaluate = Evaluator(graph)

    def insert(editor: Editor, node: Node) -> Sequence[Atom] | None:
        if node.op != "attention" or node.params["operation"].softmax is None:
            return None
        found: Attention = node.params["operation"]
        groups = _groups(found, node.inputs[::2], Origins(evaluate))
        mask, scales, cap = found.softmax
        scale = float(f"{np.abs(scales).max():.6g}") or 1.0
        q, k, v = editor.call(
            functools.partial(_before, found, groups, scales / scale), *node.inputs
        )
        sizes = len(groups), aval_of(k).shape[1], aval_of(v).shape[1]
        attend = Attend(mask, scale, cap, sizes, aval_of(k).dtype)
        result = aval_of(q).update(shape=(groups.size, sizes[2]))
        out = editor.custom("attend", attend, (q, k, v), [result])
        return editor.call(functools.partial(_after, found, groups, node.outputs[0].aval), *out)

    graph, count = rewrite(graph, insert)
    return graph, Info.of(count)


def _groups(found: Attention, stored: Sequence[Atom], origins: Origins) -> np.ndarray:
    """The heads, in a row for each key and value that they share."""
    operands = found.v, *(term.k for term in found.terms)
    numbers = [x.matrix(origins(atom))[x.rows] for x, atom in zip(operands, stored, strict=True)]
    groups: dict[bytes, list[int]] = {}
    for head, row in enumerate(np.concatenate(numbers, axis=1)):
        groups.setdefault(row.tobytes(), []).append(head)
    is_even = len(set(map(len, groups.values()))) == 1
    return np.array(list(groups.values())) if is_even else np.arange(len(found.v.rows))[:, None]


def _before(found: Attention, groups: np.ndarray, scales: np.ndarray, v: Any, *rest: Any) -> Any:
    heads, firsts, queries, keys = groups.ravel(), groups[:, 0], [], []
    dtype = jnp.result_type(v, *rest[1::2])
    for term, scale, q, k in zip(found.terms, scales, rest[::2], rest[1::2], strict=True):
        q = _rows(term.q.matrix(q), term.q.rows[heads]).astype(
            jnp.promote_types(dtype, jnp.float32)
        )
        is_plain = np.allclose(scale, 1, rtol=1e-5, atol=0)
        queries.append(q if is_plain else q * scale[heads, None].astype(q.dtype))
        keys.append(_rows(term.k.matrix(k), term.k.rows[firsts]).astype(dtype))
    v = _rows(found.v.matrix(v), found.v.rows[firsts]).astype(dtype)
    return jnp.concatenate(queries, axis=1), jnp.concatenate(keys, axis=1), v


def _after(found: Attention, groups: np.ndarray, aval: Any, out: jax.Array) -> jax.Array:
    out = _rows(out, np.argsort(groups.ravel())).reshape(found.v.rows[-1] + 1, -1, found.v.width)
    return (out.mT if found.is_head_last else out).reshape(aval.shape).astype(aval.dtype)


def _rows(x: jax.Array, rows: np.ndarray) -> jax.Array:
    """`x[rows]`, by a slice where one will do."""
    stride = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    if stride > 0 and (np.diff(rows) == stride).all():
        return x[int(rows[0]) : int(rows[-1]) + 1 : stride]
    return x[rows]
