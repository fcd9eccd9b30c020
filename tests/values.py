"""Random nested values, and a comparison that knows nothing of jaxcache's walk."""

import collections
import dataclasses
import itertools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.layout import Format, Layout

each_tier = pytest.mark.parametrize("tier", ["host", "disk"])
TORCH_DEVICES = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
each_device = pytest.mark.parametrize("device", TORCH_DEVICES)

DTYPES = "bool uint8 int16 int32 float8_e4m3fn float16 bfloat16 float32 complex64".split()  # noqa: SIM905
WIDE_DTYPES = ["int64", "float64", "complex128"]

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: object
    second: object


@jax.tree_util.register_pytree_node_class
class Registered:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"z": a, 1: b},
    lambda a, b: collections.OrderedDict(y=a, x=b),
    lambda a, b: collections.defaultdict(list, y=a, x=b),
    lambda a, b: collections.UserDict(y=a, x=b),
    lambda a, b: collections.deque([a, b], 5),
    lambda a, b: types.MappingProxyType({"y": a, "x": b}),
    Pair,
    Record,
    Registered,
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_bytes(rng, name, count):
    high = 2 if name == "bool" else 256  # NaN payloads come with the rest
    return rng.integers(0, high, count * jnp.dtype(name).itemsize, np.uint8)


def random_tensor(rng, dtypes=DTYPES + WIDE_DTYPES):
    """A dense tensor with its axes in any order, at any offset in its storage."""
    name, shape = (
        pick(rng, dtypes),
        rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5], rng.integers(5)).tolist(),
    )
    offset = int(rng.integers(3))
    data = torch.tensor(
        random_bytes(rng, name, math.prod(shape) + 3), device=pick(rng, TORCH_DEVICES)
    )
    flat = data.view(getattr(torch, name))[offset : offset + math.prod(shape)]
    return flat.reshape(shape).permute(rng.permutation(len(shape)).tolist())


def random_numpy(rng, dtypes=DTYPES + WIDE_DTYPES):
    name, shape = pick(rng, dtypes), rng.choice([0, 1, 2, 2, 3, 3, 4], rng.integers(4)).tolist()
    array = random_bytes(rng, name, math.prod(shape) + 1).view(name)[1:].reshape(shape)
    array = array.transpose(rng.permutation(len(shape)))
    return array[::-1] if shape and rng.random() < 0.2 else array


def random_jax(rng):
    array = jnp.array(random_numpy(rng, DTYPES))
    if array.size and array.ndim > 1 and rng.random() < 0.3:
        layout = Layout(tuple(rng.permutation(array.ndim).tolist()))
        return jax.device_put(array, Format(layout, array.sharding))
    return array


def random_value(rng, depth=3):
    """Arrays of three frameworks, some repeated and some views of others, in random containers."""
    made = []

    def leaf():
        earlier, choice = pick(rng, made) if made else None, rng.integers(8)
        if choice == 0:
            return pick(rng, [None, "text", 2.5, earlier])
        if choice < 3 and isinstance(earlier, torch.Tensor | np.ndarray) and earlier.ndim:
            made.append(pick(rng, [earlier[:], earlier[1:], earlier.swapaxes(0, -1)]))
        else:
            made.append(pick(rng, [random_tensor, random_numpy, random_jax])(rng))
        return made[-1]

    def node(depth):
        return pick(rng, CONTAINERS)(node(depth - 1), node(depth - 1)) if depth else leaf()

    return node(depth)


def bits(array):
    """The bytes of the elements, in logical order."""
    if isinstance(array, torch.Tensor):
        size = array.itemsize
        opaque = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(size)
        return array.detach().view(opaque or array.dtype).cpu().numpy().tobytes()
    return np.asarray(array).tobytes()


def addresses(array):
    """The address of each element."""
    if isinstance(array, torch.Tensor):
        first, strides = array.data_ptr(), [s * array.itemsize for s in array.stride()]
    else:
        first, strides = array.ctypes.data, array.strides
    return {first + int(np.dot(index, strides)) for index in np.ndindex(*array.shape)}


def pair_up(a, b):
    """The arrays of two values side by side. All else about them must be the same."""
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor | np.ndarray | jax.Array):
        return [(a, b)]
    if isinstance(a, collections.abc.Mapping):
        assert list(a) == list(b)
        assert getattr(a, "default_factory", None) is getattr(b, "default_factory", None)
        a, b = a.values(), b.values()
    elif isinstance(a, Record):
        a, b = (a.first, a.second), (b.first, b.second)
    elif isinstance(a, Registered):
        a, b = a.items, b.items
    elif not isinstance(a, list | tuple | collections.deque):
        assert a == b
        return []
    assert getattr(a, "maxlen", None) == getattr(b, "maxlen", None)
    return [pair for x, y in zip(a, b, strict=True) for pair in pair_up(x, y)]


def assert_same(original, copy):
    """The same types, bits, strides and sharing, in other memory."""
    pairs = pair_up(original, copy)
    for a, b in pairs:
        assert (a.shape, a.dtype, a.device, bits(a)) == (b.shape, b.dtype, b.device, bits(b))
        if not math.prod(a.shape):
            continue
        if isinstance(a, jax.Array):
            assert a.format.layout == b.format.layout
            continue
        assert addresses(a).isdisjoint(addresses(b))
        if max(addresses(a)) - min(addresses(a)) < math.prod(a.shape) * a.itemsize:  # no gaps
            assert a.stride() == b.stride() if torch.is_tensor(a) else a.strides == b.strides
    for (a, b), (c, d) in itertools.combinations(pairs, 2):
        assert (a is c) == (b is d)
        if type(a) is type(c) and not isinstance(a, jax.Array):
            assert len(addresses(a) & addresses(c)) == len(addresses(b) & addresses(d))
