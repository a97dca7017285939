"""Reads rows back from packed weights, so that a tied embedding is stored only once."""

import numpy as np
from torch import Tensor

from onward_worker.kernels.cpu.encoding import GAIN, GROUP, hadamard, padded
from onward_worker.kernels.cpu.launching import Constant, launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import UNIT, unpack_unit
from onward_worker.kernels.cpu.vectors import holds_floats, load, recast, scratch, store
from onward_worker.kernels.cpu.weights import PackedWeight


def embed(table: PackedWeight, token_ids: Tensor, scale: float = 1.0) -> Tensor:
    matrix, out = table.matrix, output(token_ids, table.inputs)
    arguments = (matrix, matrix.stride(0), Constant(table.bits), table.scales, table.inputs)
    launch(_embed, out, *arguments, table.input_scales, token_ids, float(scale), out)
    return out


def _embed(
    row: int,
    _: int,
    matrix: Pointer,
    panel_stride: int,
    bits: int,
    scales: Pointer,
    width: int,
    input_scales: Pointer,
    token_ids: Pointer,
    factor: Pointer,
    out: Pointer,
) -> None:
    token, into = token_ids[row], out + row * width
    panel, lane = matrix + token // LANES * panel_stride, token % LANES
    if holds_floats(matrix):
        for i in range(width):
            into[i] = panel[i * LANES + lane] * factor[0]
        return
    rotated, unit = scratch(out, padded(width)), scratch(token_ids, UNIT * LANES)
    halves, scale = recast(unit + lane, np.int16), scales[token] * factor[0] / np.float32(GAIN)
    for first in range(0, padded(width) // 2, UNIT):
        unpack_unit(unit, recast(panel, np.int32) + first // UNIT * bits * LANES, bits)
        for i in range(2 * UNIT):
            rotated[2 * first + i] = halves[i // 2 * 2 * LANES + i % 2] * scale
    for i in range(0, width, GROUP):
        j = i + LANES
        low, high = hadamard(load(rotated + i), load(rotated + j))
        store(into + i, low * load(input_scales + i, width - i), width - i)
        store(into + j, high * load(input_scales + j, width - j), width - j)
