"""Penalties, biases and grammars, which steer a sample by the tokens before it."""
