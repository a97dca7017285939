"""Runs batches on a device: padding, attention metadata, models, kernels and sampling."""

from onward_worker import former_names

former_names.install()
