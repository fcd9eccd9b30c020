import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcache as jc

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    ids: jax.Array
    label: str

    def __post_init__(self):
        object.__setattr__(self, "ids", self.ids + 1)


class Plain:
    def __init__(self, content):
        self.content = content


def test_containers_come_back_as_they_were():
    x = jnp.arange(3)
    value = {
        "z": Pair(x + 1, [None, "text", 2.5]),
        3: collections.OrderedDict(b=x + 2, a=x + 3),
        "counts": collections.defaultdict(list, y=x + 4, x=x + 5),
        "user": collections.UserDict(k=x + 6),
        "batch": Batch(x, "train"),
        "opaque": Plain([1, 2]),
    }
    parked = jc.offload(value, to="disk")
    assert jc.report(parked).disk_bytes == 7 * x.nbytes
    assert jc.report(value).disk_bytes == 0
    assert repr(jc.onload(parked)) == repr(value)


def test_what_was_shared_is_stored_once_and_shared_again():
    w = jnp.ones(100)
    parked = jc.offload({"a": w, "b": [w, w]}, to="disk")
    assert jc.report(parked).disk_bytes == w.nbytes
    back = jc.onload(parked)
    assert back["a"] is back["b"][0] is back["b"][1]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_shared_nnx_variables_stay_shared(tier):
    model = nnx.List([nnx.Linear(3, 3, rngs=nnx.Rngs(seed)) for seed in range(2)])
    model[1].kernel = model[0].kernel
    back = jc.onload(jc.offload(model, to=tier))
    assert back[0].kernel is back[1].kernel is not model[0].kernel
    np.testing.assert_array_equal(back[1](jnp.ones(3)), model[1](jnp.ones(3)))


def test_an_unknown_object_that_holds_arrays_is_refused():
    with pytest.raises(TypeError, match=r"value\['a'\]\[0\] is a .*Plain that holds arrays"):
        jc.offload({"a": [Plain({"deep": Plain(jnp.ones(2))})]})


def test_a_torch_tensor_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"value\['x'\] is a torch.Tensor"):
        jc.offload({"x": torch.ones(2)})


def test_a_value_that_contains_itself_is_refused():
    value = {"inner": []}
    value["inner"].append(value)
    with pytest.raises(ValueError, match=r"value\['inner'\]\[0\] contains itself"):
        jc.report(value)


def test_endless_nesting_is_refused():
    value = []
    for _ in range(10_000):
        value = [value]
    with pytest.raises(ValueError, match="nested more than"):
        jc.offload(value)
