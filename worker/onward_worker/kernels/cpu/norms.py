"""The norms, each fused with the addition to the residual stream before it."""

import math
from typing import Any

import torch
from torch import Tensor

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import (
    lane_ids,
    load,
    multiply_add,
    splat,
    store,
    total,
    where,
)

_ROWS = 16


def add_rms_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    scale: float = 1.0,
) -> Tensor:
    out = output(residual, len(weight))
    addend = (residual, 0.0) if update is None else (update, float(scale))
    launch(
        _add_rms_norm, out, *addend, residual, weight, len(weight), eps, out, rows_per_task=_ROWS
    )
    return out


def _add_rms_norm(
    task: int,
    rows: int,
    update: Pointer,
    scale: Pointer,
    residual: Pointer,
    weight: Pointer,
    width: int,
    eps: Pointer,
    out: Pointer,
) -> None:
    for row in task_rows(task, rows, _ROWS):
        first = row * width
        if scale[0]:
            _add(residual + first, update + first, scale[0], width)
        rms_norm(residual + first, weight, width, eps[0], out + first)


def add_layer_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
    replaces: bool = False,
) -> Tensor:
    out = residual if replaces else output(residual, len(weight))
    addend = (residual, False) if update is None else (update, True)
    arguments = (*addend, residual, weight, bias, len(weight), eps, out)
    launch(_add_layer_norm, out, *arguments, rows_per_task=_ROWS)
    return out


def _add_layer_norm(
    task: int,
    rows: int,
    update: Pointer,
    has_update: int,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    width: int,
    eps: Pointer,
    out: Pointer,
) -> None:
    for row in task_rows(task, rows, _ROWS):
        x, sums, squares = residual + row * width, splat(0.0), splat(0.0)
        if has_update:
            _add(x, update + row * width, 1.0, width)
        for i in range(0, width, LANES):
            sums += load(x + i, width - i)
        mean = total(sums) / width
        for i in range(0, width, LANES):
            centred = where(lane_ids() < width - i, load(x + i, width - i) - mean, 0.0)
            squares = multiply_add(centred, centred, squares)
        factor = 1 / math.sqrt(total(squares) / width + eps[0])
        for i in range(0, width, LANES):
            normed, left = (load(x + i, width - i) - mean) * factor, width - i
            y = multiply_add(normed, load(weight + i, left), load(bias + i, left))
            store(out + row * width + i, y, left)


@inline
def rms_norm(x: Pointer, weight: Pointer, width: int, eps: Any, out: Pointer) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        part = load(x + i, width - i)
        squares = multiply_add(part, part, squares)
    factor = 1 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, LANES):
        store(out + i, load(x + i, width - i) * factor * load(weight + i, width - i), width - i)


@inline
def _add(row: Pointer, update: Pointer, scale: Any, width: int) -> None:
    for i in range(0, width, LANES):
        left = width - i
        store(row + i, multiply_add(load(update + i, left), scale, load(row + i, left)), left)
