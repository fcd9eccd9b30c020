"""KV caches as plain pytrees. A slot knows its position, and every mask is made from positions."""

from jaxcache.kv import masks
from jaxcache.kv.attention import attend
from jaxcache.kv.cache import CacheError, check
from jaxcache.kv.full import Full, FullLayer

__all__ = ["CacheError", "Full", "FullLayer", "attend", "check", "masks"]
