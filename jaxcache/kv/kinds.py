"""The kinds that wrap another, and the choice of a kind for a layer."""

import dataclasses
from typing import Any, final

from jaxcache.kv import masks
from jaxcache.kv.full import Cross, Full
from jaxcache.kv.layer import AttentionLayer, Kind, Sizes, check_sizes
from jaxcache.kv.ring import Chunked, Sliding


@final
@dataclasses.dataclass(frozen=True)
class Quantized(Kind):
    """A kind of cache that stores the keys and values of another `kind` in 8 or 4 `bits`.

    None stands for the layer's usual kind.
    """

    kind: Kind | None = None
    bits: int = 8

    def __post_init__(self) -> None:
        _check_kind(self.kind)
        if self.bits not in (4, 8):
            raise ValueError(f"a cache is quantized to 8 or 4 bits, not {self.bits!r}")

    def build(self, sizes: Sizes) -> AttentionLayer:
        return (self.kind or Full()).build(sizes._replace(bits=self.bits))


@final
@dataclasses.dataclass(frozen=True)
class Latent(Kind):
    """A kind of cache for MLA: another `kind`, holding a latent of `rank` and a rotary key.

    It is for `attend(..., latent=True)`. None stands for the layer's usual kind.
    """

    rank: int
    kind: Kind | None = None

    def __post_init__(self) -> None:
        _check_kind(self.kind)
        check_sizes(1, rank=self.rank)

    def build(self, sizes: Sizes) -> AttentionLayer:
        return (self.kind or Full()).build(sizes._replace(value_dim=self.rank))


def kind_for(mask: masks.MaskLike, kind: Kind | None = None) -> Kind:
    """The kind of cache for a layer: `kind`, in which None becomes one that suits `mask`.

    That is a ring for a plain sliding or chunked mask, and `Full` for any other.

    >>> kind_for(masks.sliding(4), Quantized())
    Quantized(kind=Sliding(window=4, spare=0), bits=8)
    """
    _check_kind(kind)
    if isinstance(kind, Cross) and mask != masks.bidirectional:
        raise ValueError("kv.Cross holds an encoder's keys, and cannot serve a model's own")
    if isinstance(kind, Quantized | Latent):
        return dataclasses.replace(kind, kind=kind_for(mask, kind.kind))
    if kind is None and isinstance(mask, masks.Sliding):
        return Sliding(mask.window)
    if kind is None and isinstance(mask, masks.Chunked):
        return Chunked(mask.size)
    return kind or Full()


def innermost(kind: Any) -> Any:
    return innermost(kind.kind) if isinstance(kind, Quantized | Latent) else kind


def with_innermost(kind: Any, new: Kind) -> Kind:
    is_wrapper = isinstance(kind, Quantized | Latent)
    return dataclasses.replace(kind, kind=with_innermost(kind.kind, new)) if is_wrapper else new


def _check_kind(kind: Any) -> None:
    if not isinstance(kind, Kind | None):
        raise TypeError(f"{kind!r} is not a kind of cache, such as kv.Full() or kv.Paged()")
