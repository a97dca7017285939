"""A step's tensors, at fixed places in one buffer, so that recorded kernels find them again."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import aligned
from onward_protocol.control import WorkerInfo
from onward_protocol.forward import ForwardInput
from onward_worker.kernels.layout import Arrays
from onward_worker.kernels.operands import AttentionMetadata, Packing, SamplingRows, StateRows
from onward_worker.runner.buckets import most_sequences

_DTYPES = {
    "temperature": torch.float32,
    "top_p": torch.float32,
    "min_p": torch.float32,
    "seed": torch.int64,
}


@dataclass(frozen=True)
class StepTensors:
    token_ids: Tensor
    token_cells: Tensor
    sample_cells: Tensor
    sources: Tensor
    destinations: Tensor
    given_tokens: Tensor
    position_offsets: Tensor
    token_types: Tensor
    token_ranks: Tensor
    """For the tokens of all data ranks."""
    packing: Packing
    attention: AttentionMetadata
    sampling: SamplingRows
    states: StateRows


def _capacities(limits: WorkerInfo, data_size: int) -> dict[str, int]:
    sequences = most_sequences(limits)
    per_row = [field.name for field in dataclasses.fields(SamplingRows)]
    per_token = ["token_ids", "token_cells", "positions", "cache_slots", "batch_id_per_token"]
    per_token += ["given_tokens", "token_types"]
    per_sequence = ["slots", "last_page_len", "sources", "destinations"]
    per_sequence += [field.name for field in dataclasses.fields(StateRows)]
    bounds = ["cu_seqlens_q", "cu_seqlens_q_output", "cu_seqlens_kv", "indptr"]
    return {
        **dict.fromkeys(per_sequence, sequences),
        **dict.fromkeys(bounds, sequences + 1),
        **dict.fromkeys([*per_row, "batch_id_per_row", "sample_cells"], limits.max_logit_rows),
        **dict.fromkeys(per_token, limits.max_num_batched_tokens),
        "position_offsets": 3 * limits.max_num_batched_tokens,
        "token_ranks": data_size * limits.max_num_batched_tokens,
        # Last, because it is large and mostly unused: a copy to the device stops at its live end.
        "indices": sequences * -(-limits.max_model_len // limits.block_size),
    }


class StepBuffer:
    """For a device that shares the host's memory: arrays are written where kernels read them."""

    def __init__(self, limits: WorkerInfo, device: torch.device, data_size: int = 1) -> None:
        self._places, size = {}, 0
        for name, capacity in _capacities(limits, data_size).items():
            end = size + capacity * _DTYPES.get(name, torch.int32).itemsize
            self._places[name], size = slice(size, end), aligned(end)
        self._memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self._tensors = self._divide(self._memory)
        self._lengths = torch.zeros(len(self._places), dtype=torch.int64)
        self._host_lengths = self._lengths.numpy()

    def load(self, arrays: Arrays) -> None:
        self._write(arrays, self._arrays)

    def live(self, batch: ForwardInput) -> StepTensors:
        """Views of exactly what was loaded."""
        return _assemble(batch, self._live_views())

    def any_context(self, batch: ForwardInput) -> StepTensors:
        """Views that fit every later batch with as many sequences, tokens and rows as this."""
        return _assemble(batch, self._live_views() | {"indices": self._tensors["indices"]})

    def whole(self, batch: ForwardInput) -> StepTensors:
        """Views at full capacity, for kernels that read the live lengths from `counters`."""
        return _assemble(batch, self._tensors)

    def counters(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._tensors.values(), self._lengths, strict=True)

    def fetch(self, result: Tensor, rows: int) -> NDArray[Any]:
        """A result's leading rows on the host, complete once the device has finished the step."""
        return result.numpy()[:rows]

    def upload(self, array: NDArray[Any]) -> Tensor:
        """For what few steps need, and so has no fixed place."""
        return torch.from_numpy(array)

    @functools.cached_property
    def _arrays(self) -> Arrays:
        return self._as_arrays(self._memory)

    def _divide(self, memory: Tensor) -> dict[str, Tensor]:
        return {n: memory[at].view(_DTYPES.get(n, torch.int32)) for n, at in self._places.items()}

    def _as_arrays(self, memory: Tensor) -> Arrays:
        return {name: tensor.numpy() for name, tensor in self._divide(memory).items()}

    def _write(self, arrays: Arrays, places: Arrays) -> None:
        lengths = []
        for name, place in places.items():
            lengths.append(len(arrays[name]))
            place[: lengths[-1]] = arrays[name]
        self._host_lengths[:] = lengths

    def _live_views(self) -> dict[str, Tensor]:
        pairs = zip(self._tensors.items(), self._host_lengths.tolist(), strict=True)
        return {name: tensor[:length] for (name, tensor), length in pairs}


class StagedBuffer(StepBuffer):
    """For an accelerator: arrays are written to pinned memory, and cross over in one copy."""

    def __init__(
        self, limits: WorkerInfo, device: torch.device, runtime: Any, data_size: int = 1
    ) -> None:
        super().__init__(limits, device, data_size)
        size, self._pinned = len(self._memory), torch.accelerator.is_available()
        # Two, so that a step is written while the copy of the one before still waits its turn.
        stages = [torch.zeros(size, dtype=torch.uint8, pin_memory=self._pinned) for _ in range(2)]
        self._stages = itertools.cycle([(s, self._as_arrays(s), runtime.Event()) for s in stages])

    def load(self, arrays: Arrays) -> None:
        stage, places, copied = next(self._stages)
        copied.synchronize()
        self._write(arrays, places)
        used = self._places["indices"].start + len(arrays["indices"]) * places["indices"].itemsize
        self._memory[:used].copy_(stage[:used], non_blocking=True)
        copied.record()

    def fetch(self, result: Tensor, rows: int) -> NDArray[Any]:
        return result[:rows].to("cpu", non_blocking=True, copy=True).numpy()

    def upload(self, array: NDArray[Any]) -> Tensor:
        host = torch.from_numpy(array)
        staged = host.pin_memory() if self._pinned else host
        return staged.to(self._memory.device, non_blocking=True)


def _assemble(batch: ForwardInput, tensors: dict[str, Tensor]) -> StepTensors:
    values = {**tensors, "meta": batch.meta, "host": batch.attention}

    def fill(group: Any) -> Any:
        return group(
            *(
                values[field.name] if field.name in values else fill(field.type)
                for field in dataclasses.fields(group)
            )
        )

    step: StepTensors = fill(StepTensors)
    return step
