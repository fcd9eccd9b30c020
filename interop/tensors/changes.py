"""Telling whether a tensor was written to.

torch counts writes, but not those made through `.data`, which is how quantizers make theirs.
"""

from collections.abc import Callable

import torch

from interop.tensors.framework import TORCH
from jaxcache.memory.frameworks import Span
from jaxcache.memory.snapshots import same_bytes

_WORDS = 2 << 20


def watch(buffer: torch.Tensor, source: Span) -> Callable[[], bool]:
    """A test of whether `buffer`, a flat copy of `source`, has changed since."""
    if not buffer.is_cuda:
        copy = Span(TORCH.describe(buffer).storage, 0, len(buffer))
        return lambda: not same_bytes(copy, source)
    # A comparison would take as long as the transfer did.
    before = checksums(buffer)
    return lambda: not torch.equal(checksums(buffer), before)


def checksums(buffer: torch.Tensor) -> torch.Tensor:
    """Sums of the 32-bit words of each piece, with random 64-bit weights.

    Whatever a change is, the chance that it leaves its piece's sum as it was is at most 2^-33.
    """
    whole = len(buffer) // 4 * 4
    words = buffer[:whole].view(torch.int32)
    generator = torch.Generator(buffer.device).manual_seed(0)
    weights = torch.empty(min(len(words), _WORDS), dtype=torch.int64, device=buffer.device)
    weights.random_(-(2**63), None, generator=generator)
    sums = [(piece * weights[: len(piece)]).sum(0, keepdim=True) for piece in words.split(_WORDS)]
    return torch.cat([*sums, buffer[whole:].long()])
