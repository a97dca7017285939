"""Weights of one byte each, FP8 or int8, with a scale for each tensor, row, group or block."""

from collections.abc import Iterable

import torch

from onward_worker.kernels.quantized import QuantizedMatrix
from onward_worker.weights.checkpoint import StoredTensor
from onward_worker.weights.readers.pool import Decoded, QuantizationMethod, TensorPool
from onward_worker.weights.readers.scales import E8M0, WIDE_FLOATS, Block, ScaleGrid
from onward_worker.weights.readers.tensor_files import FileTensor

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)


class Fp8Method(QuantizationMethod):
    weight_block_size: Block | None = None
    weight_scale_semantics: None = None
    """GPTQModel sets it, and then the scales are divisors."""

    def decode(self, pool: TensorPool) -> Decoded:
        return read_fp8_weights(pool, [self.weight_block_size] if self.weight_block_size else [])


def read_fp8_weights(pool: TensorPool, blocks: list[Block]) -> Decoded:
    for name in (matrix.name for matrix in pool.matrices()):
        for ending in ("_scale_inv", "_scale"):  # Either is a factor.
            if name + ending in pool:
                scales = pool.take(name + ending, WIDE_FLOATS + E8M0)
                yield name, read_bytes(pool.take(name, FP8), scales, blocks)
                break


def read_bytes(codes: FileTensor, scales: FileTensor, blocks: Iterable[Block]) -> StoredTensor:
    grid = ScaleGrid.fit(codes.name, codes.shape, scales.shape, blocks)

    def load() -> QuantizedMatrix:
        return QuantizedMatrix(codes.load(), 8, grid.by_row(scales.load()))

    if codes.dtype == torch.int8:
        return StoredTensor(codes.shape, load, grid.format("INT8", 8, scales))
    return StoredTensor(codes.shape, load, grid.format("FP8", 8, scales)._replace(codes="fp8"))
