"""Fills declared weights from a checkpoint: reads this rank's slices, joins them, and packs."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Weight
from onward_worker.kernels.quantized import QuantizedMatrix, concatenate
from onward_worker.weights.checkpoint import Checkpoint, TensorSlice
from onward_worker.weights.formats import WeightBits, WeightFormat
from onward_worker.weights.params import (
    ExpertsParam,
    MatrixListParam,
    MatrixParam,
    PackedParam,
    Param,
    WeightRegistry,
)


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._packed: dict[tuple[Hashable, WeightFormat], Weight] = {}
        """So that tied layers and a self-draft share what they can.

        The first to be declared decides the rounding, so an embedding must precede its tied head.
        """
        self._scratch: Tensor | None = None

    def load(
        self,
        weights: WeightRegistry,
        bits: WeightBits,
        progress: Callable[[int], object] = lambda elements: None,
    ) -> None:
        """Gives every declared weight its value. `progress` adds up to `weights.elements`."""
        counted: set[TensorSlice] = set()
        for step in weights.steps:
            if isinstance(step, Param):
                step.value = self._value(step, weights.dtype, bits)
                progress(sum(part.elements for part in set(step.parts) - counted))
                counted.update(step.parts)
            else:
                step()
        self._scratch = None
        if weights.ranks.layout.balances_experts:
            weights.pack_again = functools.partial(self._pack_again, weights.dtype, bits)

    def _pack_again(self, dtype: torch.dtype, bits: WeightBits, experts: ExpertsParam) -> Weight:
        with self.checkpoint.unchanged():
            return self._pack_experts(experts, bits.format_of(experts.role, dtype))

    def _value(self, param: Param[Any], dtype: torch.dtype, bits: WeightBits) -> object:
        if not isinstance(param, PackedParam):
            return _transformed(param, self._read(param).to(torch.float32, copy=True))
        form = bits.format_of(param.role, dtype)
        if isinstance(param, ExpertsParam):
            return self._pack_experts(param, form)
        if isinstance(param, MatrixListParam):
            stack = _transformed(param, self._read(param))
            return [self._pack(param, matrix, form) for matrix in stack]
        assert isinstance(param, MatrixParam)
        if (key := (param.key, form)) not in self._packed:
            self._packed[key] = self._pack_matrix(param, form)
        return self._packed[key]

    def _pack_matrix(self, param: MatrixParam, form: WeightFormat) -> Weight:
        if kept := self._keep_quantized(param, form):
            return kept
        matrix = _transformed(param, self._read(param, briefly=form.bits is not None))
        return self._pack(param, matrix, form)

    def _keep_quantized(self, param: PackedParam[Any], form: WeightFormat) -> Weight | None:
        """With the checkpoint's own values, unless fewer bits or plain float32 are asked for."""
        if param.join or param.transform or form == (torch.float32, None) or not _reads_codes():
            return None
        parts = []
        for part in param.parts:
            own = self.checkpoint.read_quantized(part)
            if own is None or own.bits > (form.bits or own.bits):
                return None
            parts.append(own)
        matrix = (
            _stack(parts, param.count) if isinstance(param, ExpertsParam) else concatenate(parts)
        )
        given = (self._read_bias(param), param.gated, form.dtype, param.activation)
        return matrix and ops.pack_quantized(matrix, *given)

    def _read_bias(self, param: PackedParam[Any]) -> Tensor | None:
        return torch.cat([*map(self.checkpoint.read, param.bias)]) if param.bias else None

    def _pack_experts(self, param: ExpertsParam, form: WeightFormat) -> Weight:
        if kept := self._keep_quantized(param, form):
            return kept
        rows = _transformed(param, self._read(param))
        return self._pack(param, rows.view(param.count, -1, rows.shape[-1]), form)

    def _read(self, param: Param[Any], briefly: bool = False) -> Tensor:
        """It may map a file. If read `briefly`, it lasts only until the next such read."""
        tensors = map(self.checkpoint.read, param.parts)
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

    def _pack(self, param: PackedParam[Any], matrix: Tensor, form: WeightFormat) -> Weight:
        # Floats may be kept as they are, and a weight must not change with its file.
        if form.bits is None and (len(param.parts) == 1 or param.join):
            matrix = matrix.clone(memory_format=torch.contiguous_format)
        bias = self._read_bias(param)
        sizes = param.input_sizes() if param.input_sizes else None
        if param.role == "embedding":  # Its columns all go into one residual stream.
            sizes = torch.ones(matrix.shape[-1])
        return ops.pack_weight(matrix, bias, param.gated, *form, param.activation, sizes)


def _reads_codes() -> bool:
    """A plug-in's matmul cannot read what another module has packed."""
    users = (ops.pack_weight, ops.linear, ops.embed, ops.expert_linear)
    providers = {operation.provider for operation in users} - {None}
    return providers <= {ops.pack_quantized.provider}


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
