"""Turns a `ForwardInput` into tensors, runs the step, and builds the `ForwardOutput`."""
