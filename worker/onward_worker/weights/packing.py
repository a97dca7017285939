"""From a declared weight to its value: reads this rank's slices, joins them, and packs."""

import functools
from typing import Any

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Weight
from onward_worker.kernels.quantized import QuantizedMatrix, concatenate
from onward_worker.weights.checkpoint import Checkpoint
from onward_worker.weights.formats import WeightFormat, reads_codes
from onward_worker.weights.params import ExpertsParam, MatrixListParam, PackedParam, Param


class Packer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._scratch: Tensor | None = None

    def read_floats(self, param: Param[Any]) -> Tensor:
        return _transformed(param, self._read(param).to(torch.float32, copy=True))

    def pack(self, param: PackedParam[Any], form: WeightFormat) -> list[Weight]:
        """One weight, or each of a `MatrixListParam`'s."""
        if isinstance(param, MatrixListParam):
            stack = _transformed(param, self._read(param))
            return [self._pack_floats(param, matrix, form) for matrix in stack]
        if kept := self._keep_quantized(param, form):
            return [kept]
        if isinstance(param, ExpertsParam):
            rows = _transformed(param, self._read(param))
            return [self._pack_floats(param, rows.view(param.count, -1, rows.shape[-1]), form)]
        matrix = _transformed(param, self._read(param, briefly=form.bits is not None))
        return [self._pack_floats(param, matrix, form)]

    def release(self) -> None:
        self._scratch = None

    def _keep_quantized(self, param: PackedParam[Any], form: WeightFormat) -> Weight | None:
        """With the checkpoint's own values, unless fewer bits or plain float32 are asked for."""
        if param.join or param.transform or form.is_exact or not reads_codes(ops.pack_quantized):
            return None
        parts = []
        for part in param.parts:
            own = self._checkpoint.read_quantized(part)
            if own is None or own.bits > (form.bits or own.bits):
                return None
            parts.append(own)
        is_stack = isinstance(param, ExpertsParam)
        matrix = _stack(parts, param.count) if is_stack else concatenate(parts)
        del parts, own
        given = (self._read_bias(param), param.gated, form.dtype, param.activation)
        return ops.pack_quantized(matrix, *given) if matrix else None

    def _read(self, param: Param[Any], briefly: bool = False) -> Tensor:
        """It may map a file. If read `briefly`, it lasts only until the next such read."""
        tensors = map(self._checkpoint.read, param.parts)
        if param.join:
            return param.join(tensors)
        if len(parts := list(tensors)) == 1:
            return parts[0]
        if not briefly:
            return torch.cat(parts)
        # Reusing this memory saves a third of the loading time.
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        if self._scratch is None or self._scratch.dtype != dtype:
            self._scratch = parts[0].new_empty(0, dtype=dtype)
        return torch.cat(parts, out=self._scratch.resize_(0))

    def _read_bias(self, param: PackedParam[Any]) -> Tensor | None:
        return torch.cat([*map(self._checkpoint.read, param.bias)]) if param.bias else None

    def _pack_floats(self, param: PackedParam[Any], matrix: Tensor, form: WeightFormat) -> Weight:
        # Floats may be kept as they are, and a weight must not change with its file.
        if form.bits is None and (len(param.parts) == 1 or param.join):
            matrix = matrix.clone(memory_format=torch.contiguous_format)
        sizes = param.input_sizes() if param.input_sizes else None
        if param.role == "embedding":  # Its columns all go into one residual stream.
            sizes = torch.ones(matrix.shape[-1])
        given = (matrix, self._read_bias(param), param.gated, form.dtype)
        if form.is_fp8:
            return ops.pack_fp8(*given, param.activation)
        return ops.pack_weight(*given, form.bits, param.activation, sizes)


def _stack(parts: list[QuantizedMatrix], count: int) -> QuantizedMatrix | None:
    """Of `count` experts: from stacks, or from the same number of matrices for each."""
    if len(parts[0].shape) == 3:
        return concatenate(parts)
    each = len(parts) // count
    experts = [concatenate(parts[first : first + each]) for first in range(0, len(parts), each)]
    stacks = [expert.as_stack() for expert in experts if expert]
    return concatenate(stacks) if len(stacks) == count else None


def _transformed(param: Param[Any], tensor: Tensor) -> Tensor:
    return param.transform(tensor) if param.transform else tensor
