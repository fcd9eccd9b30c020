"""KV caches as plain pytrees. A slot knows its position, and every mask is made from positions."""

from jaxcache.kv import masks
from jaxcache.kv.attention import attend
from jaxcache.kv.cache import (
    Layers,
    capacity,
    check,
    crop,
    is_sliding,
    is_static,
    reorder,
    repeat,
    reserve,
    reset,
    select,
)
from jaxcache.kv.faults import CacheError
from jaxcache.kv.full import Cross, Full, FullLayer, Growing
from jaxcache.kv.kinds import Latent, Quantized, kind_for
from jaxcache.kv.layer import Kind, Layer
from jaxcache.kv.masks import mask_sizes
from jaxcache.kv.paged import Paged, PagedLayer
from jaxcache.kv.ring import Chunked, RingLayer, Sliding
from jaxcache.kv.state import Convolution, Recurrent, StateLayer, convolve, recur
from jaxcache.kv.steps import Step, step

__all__ = [
    "CacheError",
    "Chunked",
    "Convolution",
    "Cross",
    "Full",
    "FullLayer",
    "Growing",
    "Kind",
    "Latent",
    "Layer",
    "Layers",
    "Paged",
    "PagedLayer",
    "Quantized",
    "Recurrent",
    "RingLayer",
    "Sliding",
    "StateLayer",
    "Step",
    "attend",
    "capacity",
    "check",
    "convolve",
    "crop",
    "is_sliding",
    "is_static",
    "kind_for",
    "mask_sizes",
    "masks",
    "recur",
    "reorder",
    "repeat",
    "reserve",
    "reset",
    "select",
    "step",
]
