"""Runs batches on a device: padding, attention metadata, models, kernels and sampling."""
