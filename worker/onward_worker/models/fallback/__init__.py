"""Runs a decoder that has no family with transformers' code, on our matmuls and paged cache."""
