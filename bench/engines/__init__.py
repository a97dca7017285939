"""The engines of the comparison: how each is installed, started and driven."""
