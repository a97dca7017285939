"""The kernels of the expert operations."""

__all__: list[str] = []
