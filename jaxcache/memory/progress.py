"""Progress bars."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 1


class _Bar(tqdm):
    monitor_interval = 0  # or a thread stays behind for the life of the process


def bytes_bar(label: str, total: int, shown: bool) -> Any:
    """A bar to `update` with bytes done. Use it as a context manager."""
    return _Bar(desc=label, total=total, unit="B", unit_scale=True, disable=not shown)


def steps_bar(label: str, total: int, shown: bool) -> Any:
    """As `bytes_bar`, for steps."""
    return _Bar(desc=label, total=total, unit="step", disable=not shown)


def batches_bar(batches: Iterable[Any], label: str, shown: bool, total: int | None = None) -> Any:
    """`batches`, with a bar once they have taken a second. Use it as a context manager."""
    return _Bar(
        batches, label, total, unit="batch", delay=_DELAY_SECONDS, miniters=1, disable=not shown
    )
