"""How much memory is free."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

# Per cgroup version: where its groups are, their limit and usage files, and the entry of
# memory.stat that counts the page cache, which is given back on demand.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        *("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_host_bytes(root: Path = Path("/")) -> int:
    """The RAM that this process can still take, within the limits of its container."""
    free = [psutil.virtual_memory().available]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, cache_entries = _CGROUP_FILES[controller]
        path = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / p for p in (path, *path.parents)):
            if not (folder / limit_file).exists():
                continue
            if (limit := (folder / limit_file).read_text().strip()) != "max":
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = sum(int(stat.get(entry, 0)) for entry in cache_entries)
                free.append(int(limit) - int((folder / usage_file).read_text()) + cache)
    return max(min(free), 0)


def free_device_bytes(device: Any) -> int | None:
    """What `device` can still allocate, or None if its backend does not say."""
    if device.platform == "cpu":
        return free_host_bytes()
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def pinned_limit(device: Any) -> int | None:
    """The most host memory that XLA will pin for `device`, where it has a limit of its own."""
    if device.platform != "gpu":
        return None
    return int(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "64")) << 30
