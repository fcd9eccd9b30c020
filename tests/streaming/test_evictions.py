import jax
import jax.numpy as jnp

from jaxcache.graph.graph import from_jaxpr
from jaxcache.streaming.evictions import Evictions


def evicted_everywhere(fn, *args):
    graph = from_jaxpr(jax.make_jaxpr(fn)(*args))
    evictions = Evictions(graph, patience=0, small_bytes=1)
    return evictions.apply(evictions.choose(0, ()), graph.inputs)


def waiting(make):
    def fn(weights):
        early, x = make(weights), weights[0]
        for w in weights[:4]:
            x = x @ w
        return x + early

    return evicted_everywhere(fn, [jax.ShapeDtypeStruct((64, 64), jnp.float32)] * 40)


def test_a_cast_of_a_weight_is_made_again():
    result = waiting(lambda weights: weights[1].astype(jnp.bfloat16))
    assert ([node.op for node in result.repeats], result.spills) == (["convert_element_type"], {})


def test_a_value_made_from_many_arguments_is_stored_instead():
    result = waiting(sum)
    assert (result.repeats, len(result.spills)) == ({}, 1)
