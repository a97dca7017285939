"""How much memory a model's weights take, in the formats that they could be loaded in."""

from collections import Counter
from typing import Any

from onward_worker.kernels.operands import Weight
from onward_worker.weights.checkpoint import Checkpoint, TensorSlice
from onward_worker.weights.formats import WeightBits
from onward_worker.weights.params import PackedParam, WeightRegistry


def least_bytes(weights: WeightRegistry, bits: WeightBits, checkpoint: Checkpoint) -> float:
    """Before they are loaded. Tied weights count once."""
    widths: dict[TensorSlice, float] = {}
    for param in weights.params:
        role = param.role if isinstance(param, PackedParam) else "float32"
        form = bits.format_of(role, weights.dtype)
        for part in param.parts:
            width: float = form.bits or 8 * form.dtype.itemsize
            stored = checkpoint.format_of(part)
            if stored and stored.runs_on(weights.device) and not form.is_exact:
                width = min(width, stored.bits)
            widths.setdefault(part, width)
    return sum(part.elements * width / 8 for part, width in widths.items())


def describe_expansion(weights: WeightRegistry, checkpoint: Checkpoint) -> str | None:
    """Once they are loaded: what it costs that quantized tensors do not run as they are stored."""
    names: Counter[str] = Counter()
    stored_bytes = held_bytes = 0.0
    for param in _matrices(weights):
        values: list[Weight] = param.value if isinstance(param.value, list) else [param.value]
        formats = [(part, checkpoint.format_of(part)) for part in param.parts]
        if values[0].is_as_stored or not any(own for _, own in formats):
            continue
        names.update(own.name for _, own in formats if own)
        stored_bytes += sum(part.elements * (own.bits if own else 16) / 8 for part, own in formats)
        held_bytes += sum(value.matrix.nbytes for value in values)
    if held_bytes <= stored_bytes:
        return None
    kinds = ", ".join(f"{count} of {name}" for name, count in names.most_common())
    return (
        f"some tensors ({kinds}) do not run as they are stored: they take {held_bytes / 1e6:,.0f} "
        f"MB instead of {stored_bytes / 1e6:,.0f}, and decoding has that much more to read"
    )


def _matrices(weights: WeightRegistry) -> list[PackedParam[Any]]:
    """Routers are float32 by design, and tied weights count once."""
    packed = (param for param in weights.params if isinstance(param, PackedParam))
    return list({param.parts: param for param in packed if param.role != "float32"}.values())
