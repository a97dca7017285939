"""Turns requests into batches, and owns the KV cache's blocks and the prefix cache."""
