"""Runs a decoder that has no family with transformers' code, on our products and paged cache."""
