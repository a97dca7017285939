"""Speculative decoding: cheap guesses at the next tokens, checked by the model in one step."""
