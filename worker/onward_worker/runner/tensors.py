"""A step's tensors, at fixed places in one buffer, so that recorded kernels find them again."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onward_protocol.arrays import aligned
from onward_protocol.control import WorkerInfo
from onward_protocol.forward import ForwardInput
from onward_worker.kernels.operands import AttentionMetadata, Packing, SamplingRows
from onward_worker.runner.derive import Arrays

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
    packing: Packing
    attention: AttentionMetadata
    sampling: SamplingRows


def _capacities(limits: WorkerInfo) -> dict[str, int]:
    sequences = limits.max_num_seqs
    per_row = [field.name for field in dataclasses.fields(SamplingRows)]
    per_token = ["token_ids", "token_cells", "positions", "cache_slots", "batch_id_per_token"]
    bounds = ["cu_seqlens_q", "cu_seqlens_q_output", "cu_seqlens_kv", "indptr"]
    return {
        **dict.fromkeys(["slots", "last_page_len", "sources", "destinations"], sequences),
        **dict.fromkeys(bounds, sequences + 1),
        **dict.fromkeys([*per_row, "batch_id_per_row", "sample_cells"], limits.max_logit_rows),
        **dict.fromkeys(per_token, limits.max_num_batched_tokens),
        "indices": sequences * -(-limits.max_model_len // limits.block_size),
    }


class StepBuffer:
    def __init__(self, limits: WorkerInfo) -> None:
        places, size = {}, 0
        for name, capacity in _capacities(limits).items():
            end = size + capacity * _DTYPES.get(name, torch.int32).itemsize
            places[name], size = slice(size, end), aligned(end)
        memory = torch.zeros(size, dtype=torch.uint8)
        self._tensors = {
            n: memory[at].view(_DTYPES.get(n, torch.int32)) for n, at in places.items()
        }
        self._arrays = {name: tensor.numpy() for name, tensor in self._tensors.items()}
        self._lengths = torch.zeros(len(places), dtype=torch.int64)
        self._host_lengths = self._lengths.numpy()

    def load(self, arrays: Arrays) -> None:
        lengths = []
        for name, place in self._arrays.items():
            lengths.append(len(arrays[name]))
            place[: lengths[-1]] = arrays[name]
        self._host_lengths[:] = lengths

    def live(self, batch: ForwardInput) -> StepTensors:
        """Views of exactly what was loaded."""
        views = {
            name: t[: int(n)] for name, (t, n) in zip(self._tensors, self.counters(), strict=True)
        }
        return _assemble(batch, views)

    def whole(self, batch: ForwardInput) -> StepTensors:
        """Views at full capacity, for kernels that read the live lengths from `counters`."""
        return _assemble(batch, self._tensors)

    def counters(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._tensors.values(), self._lengths, strict=True)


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
