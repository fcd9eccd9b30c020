"""Where the storages of a `torch.save` file lie, in its zip form and in the one before torch 1.6.

`torch.load` cannot say that: it reads the older form whole, and either refuses a file that holds a
config object or runs its code.
"""

import io
import struct
import zipfile
from typing import Any, BinaryIO, NamedTuple

from interop.checkpoints.limits import check_count, check_header
from interop.checkpoints.pickles import Object, read_pickle
from interop.checkpoints.torch_tensors import Extents, storage_sizes
from jaxcache.memory.files import File

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and the extras


class Saved(NamedTuple):
    value: Any  # as `read_pickle` gives it
    extents: Extents


def is_legacy(start: bytes) -> bool:
    """Whether a file that begins so is in the older form, whatever its pickle protocol."""
    return start.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in start


def read_torch_file(file: File) -> Saved:
    with open(file.name, "rb") as stream:
        try:
            return (_read_zip if file.read(0, 4) == ZIP_MAGIC else _read_legacy)(file, stream)
        except (zipfile.BadZipFile, EOFError, NotImplementedError, OSError, RuntimeError) as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None


def _read_zip(file: File, stream: BinaryIO) -> Saved:
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in members:
        raise ValueError("it is a TorchScript program: save torch.jit.load(path).state_dict()")
    if "data.pkl" not in members:
        raise ValueError("it is a zip archive that torch.save did not write")
    check_count(sum(name.startswith("data/") for name in members), "it")

    def extent(name: str) -> tuple[int, int]:
        info = members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it has been compressed: load it in torch, and save it again")
        if not 0 <= info.header_offset <= file.size - _LOCAL_HEADER.size:
            raise EOFError(f"{name!r} is past its end")
        magic, *lengths = _LOCAL_HEADER.unpack(file.read(info.header_offset, _LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != ZIP_MAGIC or start + info.file_size > file.size:
            raise EOFError(f"{name!r} is not where it is said to be")
        return start, info.file_size

    def content(name: str) -> bytes:
        check_header(members[name].file_size, "it")
        return file.read(*extent(name))

    if "byteorder" in members and content("byteorder") != b"little":
        raise ValueError("it is big-endian: load it in torch, and save it again")
    extents = {name[5:]: extent(name) for name in members if name.startswith("data/")}
    return Saved(read_pickle(io.BytesIO(content("data.pkl"))), extents)


def _read_legacy(file: File, stream: BinaryIO) -> Saved:
    """Five pickles, and then each storage after its count of elements."""
    _, _, _, value, keys = (read_pickle(stream) for _ in range(5))
    if type(keys) is not Object or not all(type(key) is str for key in keys.items):
        raise EOFError("it has no list of storages")
    check_count(len(keys.items), "it")
    sizes, extents, start = storage_sizes(value), {}, stream.tell()
    for key in keys.items:
        if key not in sizes or start + 8 + sizes[key] > file.size:
            raise EOFError(f"storage {key!r} is past its end")
        extents[key], start = (start + 8, sizes[key]), start + 8 + sizes[key]
    return Saved(value, extents)
