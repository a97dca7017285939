"""Text generation, with its logits processors and speculative decoding."""
