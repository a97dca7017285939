"""Unpacks ggml's types of block into `QuantizedMatrix`, with no rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from onward_protocol.hub.gguf.header import GgufTensor
from onward_worker.kernels.quantized import E2M1_LEVELS, GroupValues, QuantizedMatrix
from onward_worker.weights.checkpoint import StoredFormat

_Array = np.ndarray[Any, Any]
_Parts = dict[str, _Array]
"""Fields of a `QuantizedMatrix`, with a row for each block."""

_CHUNK_WEIGHTS = 1 << 19
"""So many are unpacked at a time, within the processor's cache."""
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def is_readable(kind: GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def stored_format(kind: GGMLQuantizationType) -> StoredFormat | None:
    weights, size = GGML_QUANT_SIZES[kind]
    if kind.name in _FLOATS:
        return None
    return StoredFormat(kind.name, 8 * size / weights, "integers" if kind.name in _BLOCKS else None)


def load_rows(tensor: GgufTensor, rows: range) -> Tensor | QuantizedMatrix:
    """A type that has no unpacker here is expanded to float32."""
    if dtype := _FLOATS.get(tensor.type.name):
        return torch.from_numpy(tensor.read_rows(rows.start, len(rows))).view(dtype)
    if (block := _BLOCKS.get(tensor.type.name)) is None:
        expanded = _by_chunks(tensor, rows, lambda b: {"all": gguf.dequantize(b, tensor.type)})
        return expanded["all"]
    parts = _by_chunks(tensor, rows, block.unpack)
    codes = parts.pop("codes").view(torch.int8)
    groups = {name: GroupValues(own, codes.shape[1] // own.shape[1]) for name, own in parts.items()}
    form = {"signed": block.signed, "levels": block.levels}
    return QuantizedMatrix(codes, block.bits, **form, **groups)  # type: ignore[arg-type]


def _by_chunks(
    tensor: GgufTensor, rows: range, unpack: Callable[[_Array], _Parts]
) -> dict[str, Tensor]:
    step, whole = max(_CHUNK_WEIGHTS // tensor.shape[-1], 1), {}
    for first in range(0, len(rows), step):
        count = min(step, len(rows) - first)
        blocks = tensor.read_rows(rows[first], count).reshape(-1, GGML_QUANT_SIZES[tensor.type][1])
        for name, part in unpack(blocks).items():
            if not first:
                whole[name] = np.empty((len(rows), part.size // count), part.dtype)
            whole[name][first : first + count].reshape(part.shape)[:] = part
    # NumPy has no bfloat16.
    tensors = {name: torch.from_numpy(array) for name, array in whole.items()}
    return {n: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for n, t in tensors.items()}


def _fields(packed: _Array, bits: int, run: int) -> _Array:
    """Each `run` bytes hold as many values in their lowest `bits`, as many in the next, and so on.

    NumPy is slow on short rows, so whole arrays are shifted, and runs are moved as single items.
    """
    item = np.dtype((np.void, run))
    dense = np.ascontiguousarray(packed.view(item)).view(np.uint8)
    runs = np.empty((len(packed), packed.shape[1] // run, 8 // bits), item)
    for field in range(8 // bits):
        runs[..., field] = ((dense >> field * bits) & (1 << bits) - 1).view(item)
    return runs.view(np.uint8).reshape(len(packed), -1)


def _joined(low: _Array, high: _Array, low_bits: int, zero: int = 0) -> _Array:
    """Values whose bits are stored in two places, less their `zero`."""
    joined: _Array = (high * (1 << low_bits) | low).view(np.int8) - zero
    return joined


def _half(blocks: _Array, at: int) -> _Array:
    return blocks[:, at : at + 2].view(np.float16)


def _factor(blocks: _Array, at: int) -> _Array:
    return _half(blocks, at).astype(np.float32)


def _five_bits(packed: _Array, zero: int) -> _Array:
    high = np.unpackbits(packed[:, :4].view(np.uint32).ravel().view(np.uint8), bitorder="little")
    return _joined(_fields(packed[:, 4:], 4, 16), high.reshape(-1, 32), 4, zero)


def _q4_0(blocks: _Array) -> _Parts:
    return {"codes": _fields(blocks[:, 2:], 4, 16).view(np.int8) - 8, "scales": _half(blocks, 0)}


def _q4_1(blocks: _Array) -> _Parts:
    codes = _fields(blocks[:, 4:], 4, 16)
    return {"codes": codes, "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q5_0(blocks: _Array) -> _Parts:
    return {"codes": _five_bits(blocks[:, 2:], 16), "scales": _half(blocks, 0)}


def _q5_1(blocks: _Array) -> _Parts:
    codes = _five_bits(blocks[:, 4:], 0)
    return {"codes": codes, "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q8_0(blocks: _Array) -> _Parts:
    return {"codes": blocks[:, 2:], "scales": _half(blocks, 0)}


def _q2_k(blocks: _Array) -> _Parts:
    scales, offsets = np.hsplit(_fields(blocks[:, :16], 4, 16).view(np.int8), 2)
    factors = {"scale_factors": _factor(blocks, 80), "offset_factors": -_factor(blocks, 82)}
    return {
        "codes": _fields(blocks[:, 16:80], 2, 32),
        "scales": scales,
        "offsets": offsets,
        **factors,
    }


def _q3_k(blocks: _Array) -> _Parts:
    codes = _joined(_fields(blocks[:, 32:96], 2, 32), _fields(blocks[:, :32], 1, 32), 2, 4)
    scales = _joined(_fields(blocks[:, 96:104], 4, 8), _fields(blocks[:, 104:108], 2, 4), 4, 32)
    return {"codes": codes, "scales": scales, "scale_factors": _factor(blocks, 108)}


def _six_bit_scales(blocks: _Array) -> _Parts:
    """Four scales and four offsets have a byte each, and lend its top bits to four more of each."""
    first_scales, first_offsets, rest = blocks[:, 4:16].view(np.uint32).T
    parts = {"scale_factors": _factor(blocks, 0), "offset_factors": -_factor(blocks, 2)}
    for name, first, low in (("scales", first_scales, rest), ("offsets", first_offsets, rest >> 4)):
        later = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        parts[name] = np.stack([first & 0x3F3F3F3F, later], axis=1).view(np.int8)
    return parts


def _q4_k(blocks: _Array) -> _Parts:
    return {"codes": _fields(blocks[:, 16:], 4, 32), **_six_bit_scales(blocks)}


def _q5_k(blocks: _Array) -> _Parts:
    codes = _joined(_fields(blocks[:, 48:], 4, 32), _fields(blocks[:, 16:48], 1, 32), 4)
    return {"codes": codes, **_six_bit_scales(blocks)}


def _q6_k(blocks: _Array) -> _Parts:
    codes = _joined(_fields(blocks[:, :128], 4, 64), _fields(blocks[:, 128:192], 2, 32), 4, 32)
    scales = blocks[:, 192:208].view(np.int8)
    return {"codes": codes, "scales": scales, "scale_factors": _factor(blocks, 208)}


def _iq4_nl(blocks: _Array) -> _Parts:
    return {"codes": _fields(blocks[:, 2:], 4, 16), "scales": _half(blocks, 0)}


def _iq4_xs(blocks: _Array) -> _Parts:
    scales = _joined(_fields(blocks[:, 4:8], 4, 1), _fields(blocks[:, 2:4], 2, 1), 4, 32)
    codes = _fields(blocks[:, 8:], 4, 16)
    return {"codes": codes, "scales": scales, "scale_factors": _factor(blocks, 0)}


_EVERY_BYTE = np.arange(256, dtype=np.uint8)
_E8M0_AS_BFLOAT16 = (gguf.MXFP4.e8m0_to_fp32_half(_EVERY_BYTE).view(np.uint32) >> 16).astype(
    np.uint16
)
_E4M3_AS_FLOAT16 = gguf.NVFP4.ue4m3_to_fp32(_EVERY_BYTE).astype(np.float16)


def _mxfp4(blocks: _Array) -> _Parts:
    return {"codes": _fields(blocks[:, 1:], 4, 16), "scales": _E8M0_AS_BFLOAT16[blocks[:, :1]]}


def _nvfp4(blocks: _Array) -> _Parts:
    return {"codes": _fields(blocks[:, 4:], 4, 8), "scales": _E4M3_AS_FLOAT16[blocks[:, :4]]}


class _BlockType(NamedTuple):
    unpack: Callable[[_Array], _Parts]
    bits: int
    signed: bool = False
    levels: tuple[int, ...] | None = None


_BLOCKS = {
    "Q4_0": _BlockType(_q4_0, 4, signed=True),
    "Q4_1": _BlockType(_q4_1, 4),
    "Q5_0": _BlockType(_q5_0, 5, signed=True),
    "Q5_1": _BlockType(_q5_1, 5),
    "Q8_0": _BlockType(_q8_0, 8, signed=True),
    "Q2_K": _BlockType(_q2_k, 2),
    "Q3_K": _BlockType(_q3_k, 3, signed=True),
    "Q4_K": _BlockType(_q4_k, 4),
    "Q5_K": _BlockType(_q5_k, 5),
    "Q6_K": _BlockType(_q6_k, 6, signed=True),
    "IQ4_NL": _BlockType(_iq4_nl, 4, levels=gguf.IQ4_NL.kvalues),
    "IQ4_XS": _BlockType(_iq4_xs, 4, levels=gguf.IQ4_NL.kvalues),
    "MXFP4": _BlockType(_mxfp4, 4, levels=E2M1_LEVELS),
    "NVFP4": _BlockType(_nvfp4, 4, levels=E2M1_LEVELS),
}
