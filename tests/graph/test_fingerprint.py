import jax
import jax.numpy as jnp
import pytest

from jaxcache.graph.fingerprint import fingerprint
from jaxcache.graph.graph import from_jaxpr


def key(fn):
    return fingerprint(from_jaxpr(jax.make_jaxpr(fn)(jnp.ones((3, 3)), jnp.ones((3, 3)))))


def looping(step):
    return lambda a, b: jax.lax.fori_loop(0, 3, lambda i, x: x + step, a)


def test_separate_traces_of_the_same_work_are_equal():
    assert key(looping(1.0)) == key(looping(1.0))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda a, b: a - b, lambda a, b: b - a),
        (lambda a, b: a * 0.0, lambda a, b: a * -0.0),
        (lambda a, b: a.sum(0), lambda a, b: a.sum(1)),
        (looping(1.0), looping(2.0)),
    ],
)
def test_different_work_differs(one, other):
    assert key(one) != key(other)
