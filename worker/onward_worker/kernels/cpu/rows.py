"""The kernels that move rows: padding, the slot table and lookups."""

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.coded_weights import CodedWeight, embed_codes
from onward_worker.kernels.cpu.encoding import GAIN, GROUP, hadamard, padded
from onward_worker.kernels.cpu.launching import Constant, launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import UNIT, unpack_unit
from onward_worker.kernels.cpu.vectors import copy, holds_floats, load, recast, scratch, store
from onward_worker.kernels.cpu.weights import PackedWeight
from onward_worker.kernels.operands import Packing

_ROWS = 16
_ALL_ROWS = 1 << 30


def store_tokens(input_ids: Tensor, cells: Tensor, tokens: Tensor) -> None:
    launch(_store_tokens, cells, input_ids, cells, tokens, rows_per_task=_ALL_ROWS)


def _store_tokens(_: int, rows: int, input_ids: Pointer, cells: Pointer, tokens: Pointer) -> None:
    for row in range(rows):
        input_ids[cells[row]] = max(tokens[row], 0)


def remove_padding(input_ids: Tensor, packing: Packing) -> Tensor:
    sequences = packing.batch_id_per_token
    out = output(sequences, dtype=torch.int32)
    arguments = (
        input_ids,
        input_ids.stride(0),
        packing.slots,
        packing.cu_seqlens_q,
        sequences,
        out,
    )
    launch(_remove_padding, out, *arguments, rows_per_task=_ALL_ROWS)
    return out


def _remove_padding(
    _: int,
    tokens: int,
    input_ids: Pointer,
    width: int,
    slots: Pointer,
    starts: Pointer,
    sequences: Pointer,
    out: Pointer,
) -> None:
    for token in range(tokens):
        sequence = sequences[token]
        out[token] = input_ids[slots[sequence] * width + token - starts[sequence]]


def rebuild_padding(hidden: Tensor, packing: Packing) -> Tensor:
    sequences, width = packing.batch_id_per_row, hidden.shape[1]
    out = output(sequences, width, dtype=hidden.dtype)
    bounds = (packing.cu_seqlens_q, packing.cu_seqlens_q_output)
    arguments = (
        hidden.data_ptr(),
        width * hidden.element_size(),
        *bounds,
        sequences,
        out.data_ptr(),
    )
    launch(_rebuild_padding, out, *arguments, rows_per_task=_ROWS)
    return out


def _rebuild_padding(
    task: int,
    rows: int,
    hidden: int,
    row_bytes: int,
    starts: Pointer,
    output_starts: Pointer,
    sequences: Pointer,
    out: int,
) -> None:
    for row in task_rows(task, rows, _ROWS):
        sequence, into = sequences[row], recast(out + row * row_bytes, np.uint8)
        source = starts[sequence + 1] - output_starts[sequence + 1] + row
        if source >= starts[sequence]:
            copy(into, recast(hidden + source * row_bytes, np.uint8), row_bytes)
        else:
            for i in range(row_bytes):
                into[i] = 0


def place_rows(residual: Tensor, indices: Tensor, rows: Tensor) -> None:
    launch(_place_rows, indices, residual, indices, rows, rows.shape[1], rows_per_task=_ROWS)


def _place_rows(
    task: int, count: int, residual: Pointer, indices: Pointer, rows: Pointer, width: int
) -> None:
    for row in task_rows(task, count, _ROWS):
        copy(residual + indices[row] * width, rows + row * width, 4 * width)


def gather_angles(
    table: Tensor, positions: Tensor, offsets: Tensor, axes: Tensor | None = None
) -> Tensor:
    out = output(positions, table.shape[1])
    choice = (offsets, False) if axes is None else (axes, True)
    arguments = (table, table.shape[1], positions, offsets, *choice, out)
    launch(_gather_angles, out, *arguments, rows_per_task=_ALL_ROWS)
    return out


def _gather_angles(
    _: int,
    tokens: int,
    table: Pointer,
    width: int,
    positions: Pointer,
    offsets: Pointer,
    axes: Pointer,
    has_axes: int,
    out: Pointer,
) -> None:
    for token in range(tokens):
        into, row = out + token * width, table + positions[token] * width
        if has_axes:
            for i in range(width):
                into[i] = row[offsets[3 * token + axes[i]] * width + i]
        else:
            copy(into, row, 4 * width)


def embed(table: PackedWeight | CodedWeight, token_ids: Tensor, scale: float = 1.0) -> Tensor:
    """Reads rows back from packed weights, so that a tied embedding is stored only once."""
    if isinstance(table, CodedWeight):
        return embed_codes(table, token_ids, float(scale))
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
