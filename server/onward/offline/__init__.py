"""A model in use with no HTTP: the `LLM` class, and batch files."""
