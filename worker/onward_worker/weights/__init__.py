"""Checkpoint formats, and how weights are packed for the kernels."""
