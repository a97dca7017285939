"""Fills declared weights: from the packed cache, or else from their checkpoint."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from onward_worker.kernels.operands import Weight
from onward_worker.weights.checkpoint import Checkpoint, TensorSlice
from onward_worker.weights.formats import WeightBits, WeightFormat
from onward_worker.weights.packing import Packer
from onward_worker.weights.params import (
    ExpertsParam,
    MatrixListParam,
    MatrixParam,
    PackedParam,
    Param,
    WeightRegistry,
)

if TYPE_CHECKING:  # It needs Numba, as only the CPU kernels do.
    from onward_worker.weights.packed_cache import PackedCache

_Source = Callable[[PackedParam[Any], WeightFormat], list[Weight]]
Progress = Callable[[int], object]


def _no_progress(elements: int) -> None:
    pass


class WeightLoader:
    def __init__(
        self, checkpoint: Checkpoint, cache: "PackedCache | None" = None, settings: object = None
    ) -> None:
        """`settings` are what decides the weights, besides the checkpoint and the declarations."""
        self.checkpoint, self._packer, self._cache = checkpoint, Packer(checkpoint), cache
        self._history = settings
        """With the earlier loads, whose weights a later one may share."""
        self._shared: dict[tuple[Hashable, WeightFormat], Weight] = {}
        """So that tied layers and a self-draft share what they can.

        The first to be declared decides the rounding, so an embedding must precede its tied head.
        """

    def load(
        self,
        weights: WeightRegistry,
        bits: WeightBits,
        progress: Progress = _no_progress,
        label: str = "",
    ) -> None:
        """Gives every declared weight its value. `progress` adds up to `weights.elements`.

        `label` names them in the list of what is cached.
        """
        if weights.ranks.layout.balances_experts:
            weights.pack_again = functools.partial(self._pack_again, weights, bits)
        if not (self._cache and (digest := self.checkpoint.digest())):
            self._fill(weights, bits, self._packer.pack, progress)
            return
        declared = [param.description for param in weights.params]
        key = self._history = self._cache.key_of(
            self._history, digest, weights.dtype, bits, declared
        )
        if (cached := self._cache.open(key)) is None:
            shared, progress, first_progress = dict(self._shared), _no_progress, progress
            packed = self._fill(weights, bits, self._packer.pack, first_progress)
            self.checkpoint.digest()  # It raises if the files changed while they were read.
            if (cached := self._cache.save(key, label, packed)) is None:
                return
            # The mapped copy replaces this process's own.
            self._shared = shared
            del packed
        self._fill(weights, bits, functools.partial(_take, iter(cached)), progress)
        weights.cache_key = key

    def _fill(
        self, weights: WeightRegistry, bits: WeightBits, source: _Source, progress: Progress
    ) -> list[Weight]:
        """Returns what `source` gave, in order."""
        counted: set[TensorSlice] = set()
        given: list[Weight] = []
        for step in weights.steps:
            if not isinstance(step, Param):
                step()
                continue
            if not isinstance(step, PackedParam):
                step.value = self._packer.read_floats(step)
            else:
                form = bits.format_of(step.role, weights.dtype)
                key = (step.key, form) if isinstance(step, MatrixParam) else None
                if key in self._shared:
                    step.value = self._shared[key]
                else:
                    given += (packed := source(step, form))
                    step.value = packed if isinstance(step, MatrixListParam) else packed[0]
                    if key:
                        self._shared[key] = step.value
            progress(sum(part.elements for part in set(step.parts) - counted))
            counted.update(step.parts)
        self._packer.release()
        return given

    def _pack_again(
        self, weights: WeightRegistry, bits: WeightBits, experts: ExpertsParam
    ) -> Weight:
        with self.checkpoint.unchanged():
            return self._packer.pack(experts, bits.format_of(experts.role, weights.dtype))[0]


def _take(cached: Iterator[Weight], param: PackedParam[Any], _: WeightFormat) -> list[Weight]:
    return [next(cached) for _ in range(param.count if isinstance(param, MatrixListParam) else 1)]
