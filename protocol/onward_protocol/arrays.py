"""The array types of message fields. The codec reads the element type and rank from them."""

from typing import Annotated, TypeVar

import numpy as np
from numpy.typing import NDArray

U8 = Annotated[NDArray[np.uint8], np.uint8, 1]
I32 = Annotated[NDArray[np.int32], np.int32, 1]
I64 = Annotated[NDArray[np.int64], np.int64, 1]
F32 = Annotated[NDArray[np.float32], np.float32, 1]
I32Matrix = Annotated[NDArray[np.int32], np.int32, 2]
F32Matrix = Annotated[NDArray[np.float32], np.float32, 2]
U8Image = Annotated[NDArray[np.uint8], np.uint8, 3]
"""Height, width, and red, green and blue."""

ALIGNMENT = 64

Count = TypeVar("Count", int, NDArray[np.int32])


def ceil_div(count: Count, size: int) -> Count:
    """How many pieces of this size it takes."""
    return -(-count // size)


def aligned(size: int) -> int:
    """The next multiple of a cache line."""
    return (size + ALIGNMENT - 1) & -ALIGNMENT
