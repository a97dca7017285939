"""Ways to run the step function on the tensors that were just loaded."""

from collections.abc import Callable
from typing import Generic, TypeVar

from onward_protocol.forward import ForwardInput
from onward_worker.runner.tensors import StepBuffer, StepTensors

Result = TypeVar("Result")


class Eager(Generic[Result]):
    def __init__(self, step: Callable[[StepTensors], Result], buffer: StepBuffer) -> None:
        self._step, self._buffer = step, buffer

    def run(self, batch: ForwardInput) -> Result:
        return self._step(self._buffer.live(batch))


class Recorded(Generic[Result]):
    """For the CPU kernels: one recording serves every batch, with no padding."""

    def __init__(self, step: Callable[[StepTensors], Result], buffer: StepBuffer) -> None:
        from onward_worker.kernels.cpu.launching import Recording  # Only this platform needs Numba.

        tensors = buffer.whole(ForwardInput.from_prompts([], block_size=1))
        self._recording = Recording(lambda: step(tensors), buffer.counters())

    def run(self, batch: ForwardInput) -> Result:
        return self._recording.replay()
