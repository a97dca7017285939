"""The operations that models are written in, and each platform's kernels for them."""
