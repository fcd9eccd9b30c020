"""Checkpoint files, read and written without torch."""
