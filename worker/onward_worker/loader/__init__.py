"""From a model's files to a model on the device, and the memory that is left for its cache."""
