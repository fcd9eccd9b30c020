import collections
import dataclasses
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from flax.core import FrozenDict

import interop  # noqa: F401 (adds torch)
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


def test_without_interop_a_torch_tensor_is_refused():
    code = "import torch, jaxcache; jaxcache.offload({'x': torch.ones(2)})"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "value['x'] is a torch.Tensor: `import interop`" in error


@dataclasses.dataclass
class Derived:
    x: jax.Array

    def __post_init__(self):
        self.twice = self.x * 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Checked(Derived):
    pass


class Namespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tagged(list):
    __slots__ = ("tag",)


def test_arrays_beside_the_declared_ones_move_too():
    x = jnp.arange(3)
    tagged = Tagged([x + 1])
    tagged.tag = x + 2
    value = [Derived(x + 3), Checked(x + 4), Namespace(k=x + 5), tagged]
    value += [collections.UserList([x + 6]), collections.ChainMap({"k": x + 7})]
    parked = jc.offload(value, "disk")
    assert jc.report(parked) == jc.Report(0, 0, 9 * x.nbytes)
    back = jc.onload(parked)
    assert repr(back) == repr(value)
    assert [back[0].twice[0], back[1].twice[0], back[2].k[0], back[3].tag[0]] == [6, 8, 5, 2]


@pytest.mark.parametrize("park", [jc.offload, jc.pack])
def test_the_containers_of_torch_and_transformers(park):
    x = torch.arange(3)
    output = transformers.modeling_outputs.BaseModelOutput(x + 1, attentions=(x + 2,))
    value = [output, transformers.BatchEncoding({"ids": x + 3}), x.max(0), x.shape]
    value.append(torch.nn.utils.rnn.pack_sequence([x]))
    back = jc.onload(park(value, "disk"))
    assert list(map(type, back)) == list(map(type, value))
    assert repr(back) == repr(value)
    assert back[0].last_hidden_state is back[0]["last_hidden_state"] is not output[0]


def test_a_packed_value_does_not_keep_its_source():
    value = Batch(jnp.ones(2), "x"), collections.UserDict(k=np.ones(2)), nnx.Param(jnp.ones(3))
    sources = list(map(weakref.ref, (value[0].ids, value[1]["k"], value[2].get_raw_value())))
    packed = jc.pack(value)
    del value
    assert [source() for source in sources] == [None] * 3
    assert jc.onload(packed)[2].shape == (3,)


def test_flax_mappings_keep_their_order():
    items = {"z": jnp.ones(1), "a": jnp.zeros(1)}
    for mapping in FrozenDict({**items, 1: None}), nnx.State(items), nnx.Dict(items):
        back = jc.onload(jc.offload(mapping, "disk"))
        assert (type(back), list(back), back["a"]) == (type(mapping), list(mapping), 0)


def test_objects_without_arrays_are_kept_even_with_a_cycle():
    config = Derived("ab")
    config.parent = config
    assert jc.offload([config, np.ones(1)])[0] is config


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
