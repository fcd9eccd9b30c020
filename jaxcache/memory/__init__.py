"""Nested values and the tiers that they lie in: device, host and disk."""
