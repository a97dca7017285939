"""How many bits each kind of linear layer keeps. More go where errors move the logits most."""

from typing import Any, Literal, NamedTuple

import torch

from onward_protocol.control import Quantization
from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.platforms import Platform

Role = Literal["embedding", "attention", "gated", "down", "vocabulary", "float32"]
"""What a matrix is for. The last is never rounded, whatever the model's precision."""


class WeightFormat(NamedTuple):
    dtype: torch.dtype
    bits: int | None
    """Of quantized weights."""
    is_fp8: bool = False
    """Otherwise they are integers."""

    @property
    def is_exact(self) -> bool:
        return self.dtype == torch.float32 and self.bits is None


class WeightBits(NamedTuple):
    """None leaves the format to the platform."""

    embedding: int | None = None
    attention: int | None = None
    gated: int | None = None
    down: int | None = None
    vocabulary: int | None = None
    fp8_layers: bool = False
    """The embedding and the head stay integers, which are more accurate in as many bits."""

    def format_of(self, role: Role, dtype: torch.dtype) -> WeightFormat:
        if role == "float32":
            return WeightFormat(torch.float32, None)
        is_fp8 = self.fp8_layers and role not in ("embedding", "vocabulary")
        return WeightFormat(dtype, getattr(self, role), is_fp8)


CPU_DEFAULT = WeightBits(embedding=11, attention=10, gated=10, down=11, vocabulary=11)
"""About half the error that the accuracy rule allows."""
DRAFT = WeightBits(attention=5, gated=4, down=4, vocabulary=5)
QUANTIZED = {
    Quantization.INT8: WeightBits(embedding=8, attention=8, gated=8, down=8, vocabulary=8),
    Quantization.INT4: WeightBits(embedding=8, attention=5, gated=4, down=5, vocabulary=8),
}
_GPU_INT4 = WeightBits(embedding=6, attention=5, gated=5, down=5, vocabulary=6)
"""Its kernels round in groups, and equalize nothing."""


def quantizations(platform: Platform) -> dict[Quantization, WeightBits]:
    """Those that the platform in use can run. Of two as small, the more accurate comes first."""

    def is_usable(packer: Operation[Any, Any]) -> bool:
        is_shadowed = platform.uses_triton and not packer.provider and not reads_codes(packer)
        return packer.kernel is not packer.portable and not is_shadowed

    usable = dict(QUANTIZED) if is_usable(ops.pack_weight) else {}
    if usable and platform.uses_triton and not ops.pack_weight.provider:
        usable[Quantization.INT4] = _GPU_INT4
    if usable and is_usable(ops.pack_fp8):
        usable[Quantization.FP8] = QUANTIZED[Quantization.INT8]._replace(fp8_layers=True)
    return usable


def quantized_bits(wanted: Quantization, platform: Platform) -> WeightBits:
    if wanted not in (usable := quantizations(platform)):
        advice = f"use {' or '.join(usable)}" if usable else "leave it out"
        raise OnwardError(
            f"the {platform.name} kernels cannot run --quantization {wanted}: {advice}"
        )
    return usable[wanted]


def reads_codes(packer: Operation[Any, Any]) -> bool:
    """A plug-in's matmul cannot read what another module has packed."""
    users = (ops.pack_weight, ops.linear, ops.embed, ops.expert_linear, ops.replace_expert)
    return {operation.provider for operation in users} <= {None, packer.provider}
