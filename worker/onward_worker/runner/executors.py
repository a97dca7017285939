"""Runs a function of a step's tensors: from a CPU recording, or else operation by operation."""

from collections.abc import Callable
from typing import Generic

from onward_protocol.control import WorkerConfig
from onward_protocol.forward import ForwardInput
from onward_worker.kernels.layout import Arrays
from onward_worker.kernels.platforms import Platform
from onward_worker.layers.context import StepTensors
from onward_worker.models.base import Model
from onward_worker.runner.tensors import Result, StepBuffer


def records(model: Model, platform: Platform, config: WorkerConfig) -> bool:
    return platform.recorded and model.replayable and not config.enforce_eager


class Executor(Generic[Result]):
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
