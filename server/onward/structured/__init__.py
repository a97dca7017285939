"""The parts of a model's answer: reasoning, content and calls to tools."""
