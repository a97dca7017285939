"""How many bits each kind of linear layer keeps. More go where errors move the logits most."""

from typing import Literal, NamedTuple

import torch

from onward_protocol.control import Quantization

Role = Literal["embedding", "attention", "gated", "down", "vocabulary", "float32"]
"""What a matrix is for. The last is never rounded, whatever the model's precision."""


class WeightFormat(NamedTuple):
    dtype: torch.dtype
    bits: int | None
    """Of integer weights."""


class WeightBits(NamedTuple):
    """None leaves the format to the platform."""

    embedding: int | None = None
    attention: int | None = None
    gated: int | None = None
    down: int | None = None
    vocabulary: int | None = None

    def format_of(self, role: Role, dtype: torch.dtype) -> WeightFormat:
        if role == "float32":
            return WeightFormat(torch.float32, None)
        return WeightFormat(dtype, getattr(self, role))


CPU_DEFAULT = WeightBits(embedding=11, attention=10, gated=10, down=11, vocabulary=11)
"""About half the error that the accuracy rule allows."""
DRAFT = WeightBits(attention=5, gated=4, down=4, vocabulary=5)
QUANTIZED = {
    Quantization.INT8: WeightBits(embedding=8, attention=8, gated=8, down=8, vocabulary=8),
    Quantization.INT4: WeightBits(embedding=8, attention=5, gated=4, down=5, vocabulary=8),
}
