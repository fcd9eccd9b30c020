"""The tensors in a pickle that torch wrote, as `Stored` arrays with their strides."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from interop.checkpoints.limits import check_count
from interop.checkpoints.pickles import PERSISTENT, Global, Object
from jaxcache.memory import views
from jaxcache.memory.files import File
from jaxcache.memory.stored import PLAIN, Stored

Extents = dict[str, tuple[int, int]]  # the offset and size of each storage

_MAX_DEPTH = 32
_MAX_NAME = 1024
_MAX_AXES = 32
_MAPPINGS = ("dict", "collections.OrderedDict", "collections.defaultdict")
_WRAPPERS = tuple(
    f"torch._utils._rebuild_{name}"
    for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
)
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_WITH_ATTRIBUTES = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_STORAGES = {
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
}
# Those with no storage class of their own, which are named beside an untyped one.
_NEWER_DTYPES = {
    *("uint16", "uint32", "uint64", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}


def entries(value: Any) -> dict[str, Any]:
    """What a dict, list or tuple holds, by key or position. Nothing, for any other value."""
    if type(value) is tuple or (type(value) is Object and value.kind == "list"):
        return {str(i): item for i, item in enumerate(_items(value))}
    if type(value) is not Object or value.kind not in _MAPPINGS:
        return {}
    pairs = list(zip(value.items[::2], value.items[1::2], strict=False))
    if value.kind == "collections.OrderedDict" and value.args:  # as Python 2 pickled them
        rows = map(_items, _items(value.args[0]))
        pairs += [(row[0], row[1]) for row in rows if len(row) == 2]
    named = {str(k) if type(k) in (str, int) else f"<{i}>": v for i, (k, v) in enumerate(pairs)}
    if len(named) < len(pairs):
        raise ValueError("it has a dict in which two keys are spelled alike")
    return named


def _items(value: Any) -> Sequence[Any]:
    return value.items if type(value) is Object else value if type(value) is tuple else ()


def storage_sizes(value: Any) -> dict[str, int]:
    """The bytes of each storage that `value` refers to."""
    storages = (_storage(node) for node in _objects(value) if node.kind == PERSISTENT)
    return {key: count * dtype.itemsize for key, dtype, count in filter(None, storages)}


def holds_tensors(value: Any) -> bool:
    return any(_is_tensor_like(node) for node in _objects(value))


class Tensors:
    """Finds the tensors of one file. Those that are the same view of a storage become one."""

    def __init__(self, file: File, extents: Extents) -> None:
        self._file, self._extents = file, extents
        self._found: dict[int, dict[str, Object]] = {}
        self._searched: dict[int, Any] = {}
        self._steps = 0
        self.numpy_arrays: list[str] = []  # which lie in the pickle itself, and are not read

    def under(self, value: Any) -> dict[str, Stored]:
        """The tensors in nested dicts and lists, by their dotted paths."""
        arrays, first = {}, dict[Any, Stored]()
        for path, node in self._find(value, "", 0).items():
            array = self._tensor(node, name := path[1:] or "tensor")
            arrays[name] = first.setdefault(array.key, array) if array.size else array
        return arrays

    def _find(self, value: Any, place: str, depth: int) -> dict[str, Object]:
        if type(value) is Object and value.kind not in (*_MAPPINGS, "list"):
            if _is_tensor_like(value):
                return {"": value}
            if value.kind.startswith("numpy.") and value.kind.endswith(
                ("_reconstruct", "_frombuffer")
            ):
                self.numpy_arrays.append(place[1:])
            if any(map(_is_tensor_like, _objects(value, self._searched))):
                raise ValueError(
                    f"{place[1:] or 'its value'} is a pickled {value.kind} that holds tensors, and "
                    "only its own code could open it: save its state_dict() instead"
                )
            return {}
        if type(value) not in (Object, tuple):
            return {}
        if id(value) not in self._found:
            if depth > _MAX_DEPTH:
                raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
            self._found[id(value)] = {}  # to itself, if it holds itself
            found: dict[str, Object] = {}
            for key, item in entries(value).items():
                for path, node in self._find(item, f"{place}.{key[:99]}", depth + 1).items():
                    self._count(len(key) + len(path))
                    if found.setdefault(f".{key}{path}", node) is not node:
                        raise ValueError(f"it has two tensors named {key + path!r}")
            self._found[id(value)] = found
        check_count(len(self._found[id(value)]), "it")
        return self._found[id(value)]

    def _count(self, name_length: int) -> None:
        """A container that is met again costs the file nothing, so its names must be bounded."""
        self._steps += 1
        check_count(self._steps // 4, "it")  # a name is made again at each level above it
        if name_length > _MAX_NAME:
            raise ValueError(f"it has a tensor whose name is over {_MAX_NAME:,} characters")

    def _tensor(self, node: Object, name: str) -> Stored:
        match _unwrapped(node):
            case Object(kind, (source, int(first), tuple(shape), tuple(strides), *rest)) if (
                kind in _TENSORS and (storage := _storage(source)) and storage[0] in self._extents
            ):
                key, dtype, _ = storage
            case Object(kind) if kind not in _TENSORS:
                what = kind.removeprefix("torch._utils._rebuild_").replace("qtensor", "quantized")
                raise ValueError(f"{name!r} is not a plain tensor ({what})")
            case _:
                raise ValueError(f"{name!r} is malformed")
        if kind.endswith("_v3"):
            dtype, rest = _newer_dtype(rest[2:3], name), rest[1:]
        numbers = first, *shape, *strides
        if len(shape) != len(strides) or len(shape) > _MAX_AXES or not all(map(_is_size, numbers)):
            raise ValueError(f"{name!r} has a malformed shape")
        (start, nbytes), size = self._extents[key], dtype.itemsize
        steps, called = (
            tuple([stride * size for stride in strides]),
            f"{name!r} in {self._file.name}",
        )
        array = Stored(self._file, start + first * size, shape, dtype, dtype, PLAIN, steps, called)
        is_too_large = math.prod(filter(None, shape)) * size >= 2**63
        if is_too_large or (array.size and first * size + array.layout.high > nbytes):
            raise ValueError(f"{name!r} reaches past the end of its storage")
        # torch saves `z.conj()` and `z.conj().imag` as the bytes of `z`, and a flag.
        flags = entries(rest[2]) if len(rest) > 2 else {}
        for flag, fn in ("conj", np.conj), ("neg", np.negative):
            array = views.elementwise(fn, array) if flags.get(flag) is True else array
        return array


def _is_size(number: Any) -> bool:
    return type(number) is int and 0 <= number < 2**63


def _is_tensor_like(node: Object) -> bool:
    return node.kind.startswith(("torch._utils._rebuild_", *_WITH_ATTRIBUTES))


def _unwrapped(node: Object) -> Object:
    """The plain tensor in a parameter, in a tensor with attributes, or in one saved from XLA."""
    for _ in range(3):
        match node:
            case Object(kind, (Object() as data, *_)) if kind in _WRAPPERS:
                node = data
            case Object(kind, (Global(name), _, tuple(args), _)) if kind in _WITH_ATTRIBUTES:
                node = Object(name, args)
    return node


def _storage(node: Any) -> tuple[str, np.dtype, int] | None:
    """The key, dtype and length of a storage."""
    match node:
        case Object(kind, (("storage", Global(name), str(key), _, count, *view),)) if (
            kind == PERSISTENT and _is_size(count)
        ):
            if (dtype := _STORAGES.get(name.rpartition(".")[2])) is None:
                raise ValueError(f"it has a {name}, which is not supported")
            if view and view[0] is not None:
                raise ValueError("it is from before torch 0.4: load it in torch, and save it again")
            return key, jnp.dtype(dtype), count
    return None


def _newer_dtype(given: list[Any], name: str) -> np.dtype:
    dtype = given[0].name.removeprefix("torch.") if given and type(given[0]) is Global else None
    if dtype not in _NEWER_DTYPES:
        raise ValueError(f"{name!r} has dtype {dtype}, which is not supported")
    return jnp.dtype(dtype)


def _objects(value: Any, seen: dict[int, Any] | None = None) -> Iterator[Object]:
    """Each object that can be reached from `value`, unless it has been `seen`."""
    seen, pending = {} if seen is None else seen, [value]
    while pending:
        if type(node := pending.pop()) in (Object, tuple) and id(node) not in seen:
            seen[id(node)] = node
            if type(node) is Object:
                yield node
            pending += node if type(node) is tuple else (node.args, node.state, *node.items)
