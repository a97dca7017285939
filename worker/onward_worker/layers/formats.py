"""How many bits each kind of linear layer keeps. More go where errors move the logits most."""

from typing import Literal, NamedTuple

from onward_protocol.control import Quantization

Kind = Literal["attention", "gated", "down", "vocabulary"]


class WeightBits(NamedTuple):
    """None leaves the format to the platform."""

    attention: int | None = None
    gated: int | None = None
    down: int | None = None
    vocabulary: int | None = None


CPU_DEFAULT = WeightBits(attention=10, gated=10, down=11, vocabulary=11)
"""About half the error that the accuracy rule allows."""
DRAFT = WeightBits(attention=5, gated=4, down=4, vocabulary=5)
QUANTIZED = {
    Quantization.INT8: WeightBits(attention=8, gated=8, down=8, vocabulary=8),
    Quantization.INT4: WeightBits(attention=5, gated=4, down=5, vocabulary=8),
}
