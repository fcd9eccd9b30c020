"""Mapping weights between torch's names and layouts and those of a Flax model."""
