"""How many bits each kind of linear layer keeps. More go where errors move the logits most."""

from typing import Literal, NamedTuple

from onward_protocol.control import Quantization

Kind = Literal["embedding", "attention", "gated", "down", "vocabulary"]


class WeightBits(NamedTuple):
    """None leaves the format to the platform."""

    embedding: int | None = None
    attention: int | None = None
    gated: int | None = None
    down: int | None = None
    vocabulary: int | None = None


CPU_DEFAULT = WeightBits(embedding=11, attention=10, gated=10, down=11, vocabulary=11)
"""About half the error that the accuracy rule allows."""
DRAFT = WeightBits(attention=5, gated=4, down=4, vocabulary=5)
QUANTIZED = {
    Quantization.INT8: WeightBits(embedding=8, attention=8, gated=8, down=8, vocabulary=8),
    Quantization.INT4: WeightBits(embedding=8, attention=5, gated=4, down=5, vocabulary=8),
}
