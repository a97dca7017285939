"""Checkpoints from NVIDIA's Model Optimizer."""

from typing import Any, Literal

import torch
from pydantic import BaseModel, model_validator

from onward_worker.weights.checkpoint import StoredTensor
from onward_worker.weights.readers.fp4 import read_fp4
from onward_worker.weights.readers.fp8 import FP8, read_bytes
from onward_worker.weights.readers.pool import Decoded, QuantizationMethod, TensorPool
from onward_worker.weights.readers.scales import E8M0, WIDE_FLOATS, with_input_factors

_BLOCK = (128, 128)

_Algorithm = Literal[
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "MXFP4",
    "W4A16_MXFP4",
    "NVFP4",
    "NVFP4_AWQ",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "W4A8_MXFP4_FP8",
    "W8A16",
    "W8A8_SQ_PER_CHANNEL",
]


class _QuantizedLayer(BaseModel):
    quant_algo: _Algorithm


class ModelOptMethod(QuantizationMethod):
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION", None] = None
    quantized_layers: dict[str, _QuantizedLayer] | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """hf_quant_config.json has the settings one level down."""
        return fields | inner if isinstance(inner := fields.get("quantization"), dict) else fields

    def decode(self, pool: TensorPool) -> Decoded:
        for name in (matrix.name for matrix in pool.matrices()):
            if f"{name}_scale" in pool:
                stored = _read_weight(pool, name)
                smoothing = f"{name.rpartition('.')[0]}.pre_quant_scale"
                factors = pool.find(smoothing, WIDE_FLOATS, stored.shape[-1:])
                yield name, with_input_factors(stored, factors.load) if factors else stored


def _read_weight(pool: TensorPool, name: str) -> StoredTensor:
    codes = pool.take(name, (*FP8, torch.int8, torch.uint8))
    if codes.dtype == torch.uint8:
        return read_fp4(pool, codes, name, "_scale_2", lambda factor: factor)
    scales = pool.take(f"{name}_scale", WIDE_FLOATS + E8M0)
    match scales.shape:
        case (rows, 1, columns, 1):
            scales = scales.reshaped(rows, columns)
    return read_bytes(codes, scales, [_BLOCK])
