"""What onward's processes say to each other, and how it travels."""

from onward_protocol.client import WorkerClient
from onward_protocol.errors import OnwardError
from onward_protocol.forward import (
    AttentionInput,
    BatchMeta,
    BlockCopy,
    ForwardInput,
    ForwardOutput,
)
from onward_protocol.sampling import Sampling

__all__ = [
    "AttentionInput",
    "BatchMeta",
    "BlockCopy",
    "ForwardInput",
    "ForwardOutput",
    "OnwardError",
    "Sampling",
    "WorkerClient",
]
