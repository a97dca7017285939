"""Image files: fetching them, decoding them, and laying them out for a model's encoder."""
