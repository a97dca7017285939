"""Starts, watches and replaces the schedulers and workers."""
