"""Turns requests into batches: sequences, blocks, the prefix cache and the policy."""
