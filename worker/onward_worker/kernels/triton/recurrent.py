"""The kernels of the recurrent operations."""

__all__: list[str] = []
