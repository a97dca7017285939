"""Fills declared weights from a checkpoint: reads this rank's slices, joins them, and packs."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Weight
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
            matrix = _transformed(param, self._read(param, briefly=form.bits is not None))
            self._packed[key] = self._pack(param, matrix, form)
        return self._packed[key]

    def _pack_experts(self, param: ExpertsParam, form: WeightFormat) -> Weight:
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
        bias = torch.cat([*map(self.checkpoint.read, param.bias)]) if param.bias else None
        sizes = param.input_sizes() if param.input_sizes else None
        if param.role == "embedding":  # Its columns all go into one residual stream.
            sizes = torch.ones(matrix.shape[-1])
        return ops.pack_weight(matrix, bias, param.gated, *form, param.activation, sizes)


def _transformed(param: Param[Any], tensor: Tensor) -> Tensor:
    return param.transform(tensor) if param.transform else tensor
