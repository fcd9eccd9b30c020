import jax
import jax.numpy as jnp
import pytest

from jaxcache.graph.graph import from_jaxpr
from jaxcache.graph.liveness import peak_bytes

MATRIX, VECTOR = 100 * 100 * 4, 100 * 4


def graph_of(fn):
    return from_jaxpr(jax.make_jaxpr(fn)(jnp.ones((100, 100)), jnp.ones(100)))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda w, x: (jnp.exp(w) * x).sum(axis=1), VECTOR),  # all fused into the sum
        (lambda w, x: x @ w.T, VECTOR),  # the product reads the matrix either way
        (lambda w, x: jnp.exp(w) @ x, MATRIX + VECTOR),
        (lambda w, x: w @ w @ w @ w @ w, 2 * MATRIX),  # each product frees the one before
        (lambda w, x: [w @ w, x][1], 0),  # never computed
        (lambda w, x: (w @ w).at[0].set(x), MATRIX + VECTOR // 100),  # in place, beside its index
    ],
)
def test_peak(fn, expected):
    assert expected - 4 <= peak_bytes(graph_of(fn)) <= expected


def test_only_a_writable_input_is_updated_in_place():
    graph = graph_of(lambda w, x: jax.lax.dynamic_update_slice(w, x[None], (0, 0)))
    assert peak_bytes(graph) >= MATRIX
    assert peak_bytes(graph, writable=graph.inputs) < 2 * VECTOR
