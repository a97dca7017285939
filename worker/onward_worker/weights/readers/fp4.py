"""4-bit floats, two to a byte: MXFP4 with powers of two for scales, and NVFP4 with FP8 scales."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from onward_worker.kernels.quantized import E2M1_LEVELS, QuantizedMatrix
from onward_worker.weights.checkpoint import StoredTensor
from onward_worker.weights.readers.bit_fields import unpack
from onward_worker.weights.readers.pool import Decoded, QuantizationMethod, TensorPool, misshapen
from onward_worker.weights.readers.scales import E8M0, WIDE_FLOATS, ScaleGrid
from onward_worker.weights.readers.tensor_files import FileTensor

_MX_BYTES = 16
"""Of the codes that share a scale."""


class Mxfp4Method(QuantizationMethod):
    def decode(self, pool: TensorPool) -> Decoded:
        for name in pool.stems("_blocks"):
            blocks = pool.take(f"{name}_blocks", [torch.uint8])
            if len(blocks.shape) != 4 or blocks.shape[-1] != _MX_BYTES:
                raise misshapen(blocks)
            experts, rows, groups, _ = blocks.shape
            scales = pool.take(f"{name}_scales", E8M0, (experts, rows, groups))
            stack = _read_fp4(blocks.reshaped(experts, rows, groups * _MX_BYTES), scales, "MXFP4")
            # As floats, transformers has these experts as [inputs, outputs].
            yield name, stack._replace(shape=(experts, stack.shape[-1], rows), transposed=True)


def read_fp4(
    pool: TensorPool, codes: FileTensor, name: str, ending: str, factor: Callable[[Tensor], Tensor]
) -> StoredTensor:
    """NVFP4 has a second scale for the whole weight `name`, which has this `ending`."""
    scales = pool.take(f"{name}_scale", (*E8M0, torch.float8_e4m3fn))
    if scales.dtype in E8M0:
        return _read_fp4(codes, scales, "MXFP4")
    overall = pool.take(name + ending, WIDE_FLOATS, (), (1,), codes.shape[:-2])
    return _read_fp4(codes, scales, "NVFP4", lambda: factor(overall.load().float()))


def _read_fp4(
    codes: FileTensor, scales: FileTensor, kind: str, factors: Callable[[], Tensor] | None = None
) -> StoredTensor:
    if len(codes.shape) < 2:
        raise misshapen(codes)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    grid = ScaleGrid.fit(codes.name, shape, scales.shape)

    def load() -> QuantizedMatrix:
        halved = grid.by_row(scales.load())
        halved.values.div_(2)
        fields = unpack(codes.load(), 4, shape[-1]).view(torch.int8)
        matrix = QuantizedMatrix(fields, 4, halved, signed=False, levels=E2M1_LEVELS)
        if factors is None:
            return matrix
        return replace(matrix, scale_factors=ScaleGrid(shape, *shape[-2:]).by_row(factors()))

    return StoredTensor(shape, load, grid.format(kind, 4, scales))
