"""Logits processors: penalties, biases and grammars, which depend on the tokens before."""
