"""Flax NNX models. Their weights have the names and layouts of their PyTorch checkpoints."""
