"""The kernels that treat one row at a time: padding, the slot table and the norm."""

import math

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import copy, load, multiply_add, recast, splat, store, total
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


def add_rms_norm(
    update: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    out = output(residual, len(weight))
    addend = (residual, False) if update is None else (update, True)
    launch(
        _add_rms_norm, out, *addend, residual, weight, len(weight), eps, out, rows_per_task=_ROWS
    )
    return out


def _add_rms_norm(
    task: int,
    rows: int,
    update: Pointer,
    has_update: int,
    residual: Pointer,
    weight: Pointer,
    width: int,
    eps: Pointer,
    out: Pointer,
) -> None:
    for row in task_rows(task, rows, _ROWS):
        first, squares = row * width, splat(0.0)
        for i in range(0, width, LANES):
            x = load(residual + first + i, width - i)
            if has_update:
                x += load(update + first + i, width - i)
                store(residual + first + i, x, width - i)
            squares = multiply_add(x, x, squares)
        scale = 1 / math.sqrt(total(squares) / width + eps[0])
        for i in range(0, width, LANES):
            x = load(residual + first + i, width - i) * scale
            store(out + first + i, x * load(weight + i, width - i), width - i)
