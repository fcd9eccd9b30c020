"""The arrays of one safetensors file, from its header."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxcache.memory.files import File
from jaxcache.memory.stored import Stored

_DTYPES = {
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
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F32": jnp.float32,
    "F64": jnp.float64,
    "C64": jnp.complex64,
}


def read_safetensors(path: Path) -> dict[str, Stored]:
    """The file's arrays by name, unread."""
    file = File.open(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_fault(path)} ({error})") from None

    # The library gives no offsets, but it has checked that the arrays follow one another from the
    # end of the header, whose length is the file's first eight bytes.
    length = np.empty(8, np.uint8)
    file.read_into(length, 0)
    offset = 8 + int(length.view("<u8")[0])
    arrays = {}
    for name, code, shape in entries:
        if code not in _DTYPES:
            raise ValueError(f"{name!r} in {path} has dtype {code}, which is not supported")
        dtype = np.dtype(_DTYPES[code])
        arrays[name] = Stored(file, offset, shape, dtype, dtype, name=f"{name!r} in {path}")
        offset += arrays[name].nbytes
    return arrays


def _fault(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return "is a git-LFS pointer, not the weights: run `git lfs pull`"
    return "is truncated or is not a safetensors file"
