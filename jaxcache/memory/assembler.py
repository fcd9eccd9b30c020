"""An offloaded array that arrives in blocks of rows."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Sharding

from jaxcache.memory.buffers import Memory, allocate_each, as_bytes
from jaxcache.memory.jax_arrays import read_out
from jaxcache.memory.spill import Directory, Extent
from jaxcache.memory.stored import Origin, Stored, Tier
from jaxcache.memory.tiers import in_tier
from jaxcache.memory.transfers import adopt


class Assembler:
    def __init__(self, whole: Any, sharding: Sharding, tier: Tier, folder: Directory) -> None:
        self._whole, self._sharding, self._missing = whole, sharding, whole.shape[0]
        nbytes = whole.size * whole.dtype.itemsize
        self._row_bytes = nbytes // whole.shape[0]
        self._storage = (
            Extent(nbytes, folder) if tier == "disk" else Memory(*allocate_each([nbytes]))
        )

    def add(self, rows: jax.Array, start: int) -> Any:
        """Itself or, once no row is missing, the array."""
        block, offset = read_out(rows), start * self._row_bytes
        block.check_whole()
        data = as_bytes(block.storage.data)  # type: ignore[attr-defined]
        if isinstance(self._storage, Extent):
            self._storage.write(data, offset)
        else:
            self._storage.data[offset : offset + len(data)] = data
        self._missing -= len(rows)
        if self._missing:
            return self
        sharding = in_tier(self._sharding, "device")
        origin: Origin = dataclasses.replace(block.origin, sharding=sharding)
        array = Stored(self._storage, 0, self._whole.shape, block.dtype, block.encoding, origin)
        if isinstance(self._storage, Extent):
            return array
        return adopt([(array, self._storage.data, in_tier(sharding, "host"))])[0]
