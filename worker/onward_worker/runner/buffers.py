"""A step's tensors, at fixed places in one buffer, so that recorded kernels find them again."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import aligned, ceil_div
from onward_protocol.control import WorkerConfig
from onward_protocol.forward import ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels.layout import Arrays
from onward_worker.kernels.platforms import Platform
from onward_worker.layers.context import StepTensors
from onward_worker.models.base import Model
from onward_worker.runner.buckets import most_sequences

if TYPE_CHECKING:
    from onward_worker.kernels.cpu.launching import Recording

Result = TypeVar("Result")


def _declared(group: Any) -> Iterator[tuple[str, tuple[str, torch.dtype]]]:
    for field in dataclasses.fields(group):
        if hasattr(field.type, "__metadata__"):
            yield field.name, field.type.__metadata__
        elif field.name not in ("meta", "host"):
            yield from _declared(field.type)


# Pages come last, being many and mostly unused: a copy to the device stops at their live end.
_TENSORS = dict(sorted(_declared(StepTensors), key=lambda entry: entry[1][0] == "pages"))


def _capacities(limits: WorkerInfo, data_size: int) -> dict[str, int]:
    sequences, tokens = most_sequences(limits), limits.max_num_batched_tokens
    return {
        "sequences": sequences,
        "bounds": sequences + 1,
        "rows": limits.max_logit_rows,
        "tokens": tokens,
        "axes of tokens": 3 * tokens,
        "tokens of all data ranks": data_size * tokens,
        "pages": sequences * ceil_div(limits.max_model_len, limits.block_size),
    }


def make_buffer(
    limits: WorkerInfo, device: torch.device, platform: Platform, data_size: int = 1
) -> "StepBuffer":
    if platform.is_accelerator:
        return StagedBuffer(limits, device, platform.runtime, data_size)
    return StepBuffer(limits, device, data_size)


class StepBuffer:
    """For a device that shares the host's memory: arrays are written where kernels read them."""

    def __init__(self, limits: WorkerInfo, device: torch.device, data_size: int = 1) -> None:
        self._places, size, capacities = {}, 0, _capacities(limits, data_size)
        for name, (unit, dtype) in _TENSORS.items():
            end = size + capacities[unit] * dtype.itemsize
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

    def record(self, step: Callable[[StepTensors], Result]) -> "Recording[Result]":
        """For the CPU kernels, which read at each replay how much of a tensor has been loaded."""
        from onward_worker.kernels.cpu.launching import Recording  # Only they need Numba.

        whole = _assemble(ForwardInput.from_prompts([], block_size=1), self._tensors)
        lengths = zip(self._tensors.values(), self._lengths, strict=True)
        return Recording(lambda: step(whole), lengths)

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
        return {n: memory[at].view(_TENSORS[n][1]) for n, at in self._places.items()}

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


def is_recorded(model: Model, platform: Platform, config: WorkerConfig) -> bool:
    return platform.recorded and model.replayable and not config.enforce_eager


class StepExecutor(Generic[Result]):
    """Runs a function of the buffer's tensors: from the kernels' recording, or else eagerly."""

    def __init__(
        self, function: Callable[[StepTensors], Result], buffer: StepBuffer, recorded: bool
    ) -> None:
        """One recording serves every batch, with no padding."""
        self._function, self._buffer = function, buffer
        self.recording = buffer.record(function) if recorded else None

    def run(self, batch: ForwardInput, arrays: Arrays) -> Result:
        """Starts the step. The result may be overwritten by the next."""
        self._buffer.load(arrays)
        if self.recording:
            return self.recording.replay()
        return self._function(self._buffer.live(batch))
