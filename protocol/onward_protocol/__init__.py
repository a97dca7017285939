"""What onward's processes say to each other, and how it travels."""

from onward_protocol.errors import OnwardError
from onward_protocol.forward import (
    AttentionInput,
    BatchMeta,
    BlockCopy,
    ForwardInput,
    ForwardOutput,
)
from onward_protocol.sampling import Sampling
from onward_protocol.transport.client import WorkerClient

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
