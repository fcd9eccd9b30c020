"""PyTorch checkpoints and hub models, for jaxcache. Neither needs torch."""

from interop.checkpoint import read_checkpoint
from interop.models import load_model
from interop.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Tokenizer", "load_model", "load_tokenizer", "read_checkpoint"]
