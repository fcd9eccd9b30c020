"""Teaching Orbax to write and read arrays on disk, as it does JAX arrays but a few at a time."""

import asyncio
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import type_handlers

from jaxcache.memory.buffers import return_freed_memory
from jaxcache.memory.interrupts import stop_if, uninterrupted
from jaxcache.memory.jax_arrays import is_key
from jaxcache.memory.moves import move
from jaxcache.memory.spill import Directory
from jaxcache.memory.stored import Stored
from jaxcache.memory.tiers import default_sharding, in_tier, sharding_of, tier_of
from jaxcache.memory.transfers import waves

_DAMAGE = "OUT_OF_RANGE", "DATA_LOSS", "NOT_FOUND"  # how errors of Orbax's store begin


@dataclasses.dataclass
class _Like(ocp.ArrayRestoreArgs):
    like: Any = None
    directory: Directory = None


class _Handler(type_handlers.ArrayHandler):
    on_saved: Callable[[int], object]
    interrupts: list[BaseException]

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        for wave in waves(values):
            stop_if(self.interrupts)
            arrays = [move([x], ["host"])[0] if isinstance(x, Stored) else x for x in values[wave]]
            for write in await super().serialize(arrays, infos[wave], args and args[wave]):
                await asyncio.to_thread(write.result)
            self.on_saved(sum(x.size * x.dtype.itemsize for x in arrays))
            del arrays
            return_freed_memory()
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Any:
        for info, saved, arg in zip(infos, await self.metadata(infos), args, strict=True):
            shape = saved.shape[:-1] if is_key(arg.like.dtype) else saved.shape
            if tuple(shape) != arg.like.shape:
                raise ValueError(f"{info.name!r} was saved as {shape}, not {arg.like.shape}")
        results: list[Any] = []
        for wave in waves([arg.like for arg in args]):
            stop_if(self.interrupts)
            arrays = await super().deserialize(infos[wave], args[wave])
            results += map(_as_its_like, arrays, args[wave])
            return_freed_memory()
        return results


@contextlib.contextmanager
def _checkpointer(on_saved: Callable[[int], object] = id) -> Iterator[ocp.Checkpointer]:
    registry = type_handlers.create_type_handler_registry(
        *(
            (kind, type_handlers.get_type_handler(kind))
            for kind in (int, float, str, np.number, np.ndarray)
        )
    )
    # The store is where Orbax notes which arrays are PRNG keys.
    standard: Any = type_handlers.get_type_handler(jax.Array)
    handler = _Handler(array_metadata_store=standard._array_metadata_store)
    handler.on_saved = on_saved
    registry.add(jax.Array, handler, lambda kind: issubclass(kind, jax.Array | Stored))
    trees, earlier = ocp.PyTreeCheckpointHandler(type_handler_registry=registry), _orbax_threads()
    with uninterrupted() as handler.interrupts, ocp.Checkpointer(trees) as checkpointer:
        try:
            yield checkpointer
        except Exception:  # Orbax raises the first error, and leaves its other threads writing.
            for thread in _orbax_threads() - earlier:
                thread.join()
            raise


def _orbax_threads() -> set[threading.Thread]:
    threads = filter(threading.Thread.is_alive, threading.enumerate())
    return {thread for thread in threads if type(thread).__module__.startswith("orbax.")}


def write(path: Path, state: Any, on_saved: Callable[[int], object]) -> None:
    with _checkpointer(on_saved) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(state))


def wait_for_all_processes(point: str) -> None:
    ocp.multihost.sync_global_processes(f"jaxcache:{point}")


def read(path: Path, like: Any, directory: Directory) -> Any:
    def arguments(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | Stored | jax.ShapeDtypeStruct):
            return ocp.RestoreArgs(type(leaf))
        tier = "device" if tier_of(leaf) == "device" else "host"
        sharding = in_tier(sharding_of(leaf) or default_sharding(), tier)
        return _Like(jax.Array, sharding=sharding, like=leaf, directory=directory)

    args = ocp.args.PyTreeRestore(like, restore_args=jax.tree.map(arguments, like))
    folder = path.stat()
    try:
        with _checkpointer() as checkpointer:
            return checkpointer.restore(path, args=args)
    except Exception as error:
        if str(error.__cause__ or error).startswith(_DAMAGE):
            raise ValueError(f"{path} is truncated or damaged") from error
        raise
    finally:  # Orbax opens each array by its path.
        if not os.path.samestat(folder, path.stat()):
            raise OSError(f"{path} was replaced while it was being read: restore it again")


def _as_its_like(array: Any, arguments: _Like) -> Any:
    return move([array], [tier_of(arguments.like)], directory=arguments.directory)[0]
