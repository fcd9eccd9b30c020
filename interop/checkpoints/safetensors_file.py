"""One safetensors file: its arrays from its header, and writing one a piece at a time."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from interop.checkpoints.limits import check_count, check_header
from jaxcache.memory.buffers import allocate
from jaxcache.memory.files import File, write_at
from jaxcache.memory.stored import PIECE_BYTES, PLAIN, Stored
from jaxcache.memory.threads import run_reads

_DTYPES = {
    code: np.dtype(dtype)
    for code, dtype in {
        "BOOL": jnp.bool_,
        "U8": jnp.uint8,
        "I8": jnp.int8,
        "U16": jnp.uint16,
        "I16": jnp.int16,
        "U32": jnp.uint32,
        "I32": jnp.int32,
        "U64": jnp.uint64,
        "I64": jnp.int64,
        "F8_E4M3": jnp.float8_e4m3fn,
        "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
        "F8_E5M2": jnp.float8_e5m2,
        "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
        "F8_E8M0": jnp.float8_e8m0fnu,
        "F16": jnp.float16,
        "BF16": jnp.bfloat16,
        "F32": jnp.float32,
        "F64": jnp.float64,
        "C64": jnp.complex64,
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def read_safetensors(file: File) -> tuple[dict[str, Stored], dict[str, str]]:
    """The file's arrays by name, unread, and its metadata."""
    header_bytes = int.from_bytes(file.read(0, 8), "little")
    if header_bytes <= file.size - 8:  # or the library will say what is wrong
        check_header(header_bytes, file.name)
        check_count(file.read(8, header_bytes).count(b'"data_offsets"'), file.name)
    try:
        opened = safetensors.safe_open(file.name, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file.name} is truncated or is not a checkpoint ({error})") from None

    # The library gives no offsets, but it has checked that the arrays follow one another.
    arrays, offset = {}, 8 + header_bytes
    with opened:
        for name in opened.offset_keys():
            entry, called = opened.get_slice(name), f"{name!r} in {file.name}"
            if (dtype := _DTYPES.get(entry.get_dtype())) is None:
                raise ValueError(f"{called} has dtype {entry.get_dtype()}, which is not supported")
            shape = tuple(entry.get_shape())
            arrays[name] = array = Stored(file, offset, shape, dtype, dtype, PLAIN, None, called)
            offset += array.size * dtype.itemsize
        return arrays, opened.metadata() or {}


def write_safetensors(
    path: Path,
    arrays: Mapping[str, Stored],
    ties: Mapping[str, str],
    on_written: Callable[[int], object],
) -> None:
    """`ties` maps each name that is left out to its array's, as safetensors' `save_model` does.

    The library's own writer needs all the arrays in memory at once.
    """
    header: dict[str, object] = {_METADATA: {**ties, "format": "pt"}}
    offsets, end = {}, 0
    for name in sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize):  # keeps all aligned
        array = arrays[name]
        if name == _METADATA or array.dtype not in _CODES:
            raise ValueError(f"safetensors cannot hold {name!r}, of dtype {array.dtype}")
        offsets[name], end = end, end + array.nbytes
        span = [offsets[name], end]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    check_header(len(text), path.name)

    with path.open("xb") as file:

        def copy(array: Stored, start: int, nbytes: int, place: int) -> None:
            array.read_into(buffer := allocate(nbytes), start // array.dtype.itemsize)
            on_written(sum(write_at(file.fileno(), buffer, place + start)))

        file.write(len(text).to_bytes(8, "little") + text)
        file.flush()
        copies = []
        for name, offset in offsets.items():
            array, place = arrays[name], 8 + len(text) + offset
            # A piece of a transposed array would touch all of it.
            step = PIECE_BYTES if array.is_in_order else max(array.nbytes, 1)
            copies += [
                functools.partial(copy, array, start, min(step, array.nbytes - start), place)
                for start in range(0, array.nbytes, step)
            ]
        is_piecemeal = all(array.is_in_order for array in arrays.values())
        run_reads(copies, end if is_piecemeal else 0)
        os.fsync(file.fileno())
