"""Generating tokens from any model that has a cached step."""
