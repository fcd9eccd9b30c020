"""The one description of where an array's elements lie: its shape, and its strides in bytes."""

import functools
import math
from typing import NamedTuple, Self

import numpy as np


class Layout(NamedTuple):
    """Make one with `Layout.of`. Positions are in bytes from the first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    low: int  # below zero if a stride is
    high: int  # one past the last byte
    nbytes: int  # of the elements; more than `high - low` if they overlap, less if there are gaps
    is_row_major: bool

    @classmethod
    @functools.lru_cache(4096)
    def of(cls, shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int) -> Self:
        """Without `strides`, row-major.

        >>> Layout.of((3, 2), (4, 16), itemsize=4)
        Layout(shape=(3, 2), strides=(4, 16), low=0, high=28, nbytes=24, is_row_major=False)
        """
        row_major = tuple(itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        strides = row_major if strides is None else strides
        if 0 in shape:
            return cls(shape, strides, 0, 0, 0, True)
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        return cls(
            shape,
            strides,
            low=sum(min(reach, 0) for reach in reaches),
            high=sum(max(reach, 0) for reach in reaches) + itemsize,
            nbytes=math.prod(shape) * itemsize,
            # The stride of an axis of length one is never taken, so it may be anything.
            is_row_major=all(
                size == 1 or a == b for size, a, b in zip(shape, strides, row_major, strict=True)
            ),
        )

    @property
    def has_gaps(self) -> bool:
        return self.high - self.low > self.nbytes

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a range of bytes, each once, in some order of the axes."""
        if not self.nbytes:
            return True
        step = self.nbytes // math.prod(self.shape)
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride != step:
                return False
            step *= size
        return True

    def over(self, buffer: np.ndarray, offset: int, dtype: np.dtype) -> np.ndarray:
        """The array whose first element is at `offset` in `buffer`."""
        if not self.nbytes:
            return np.empty(self.shape, dtype)
        return np.ndarray(self.shape, dtype, buffer, offset, self.strides)
