"""What the worker's loop needs of a runner, whatever its task."""

from typing import Any, NamedTuple, Self

from onward_protocol.arrays import F32Matrix
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels.platforms import Platform


class Launched(NamedTuple):
    output: ForwardOutput
    """Its arrays are filled once `finished` has passed."""
    finished: Any
    """An event of the platform's runtime."""
    hidden: F32Matrix | None = None
    """A row for each token, if the model shows them."""
    draft_seconds: float = 0.0
    guidance_seconds: float = 0.0

    @classmethod
    def on(cls, platform: Platform, output: ForwardOutput, hidden: F32Matrix | None = None) -> Self:
        """It is done when the device has done all that it has been given so far."""
        finished = platform.runtime.Event()
        finished.record()
        return cls(output, finished, hidden)

    def is_done(self) -> bool:
        return bool(self.finished.query())

    def wait(self) -> ForwardOutput:
        self.finished.synchronize()
        return self.output


class Runner:
    limits: WorkerInfo

    @property
    def summary(self) -> str:
        """For the line that says that the model has loaded."""
        return (
            f"the KV cache holds {(self.limits.num_blocks - 1) * self.limits.block_size:,} tokens"
        )

    def launch(self, batch: ForwardInput) -> Launched:
        """The batch must be valid. An accelerator only queues the step behind those before it."""
        raise NotImplementedError

    def will_wait(self, batch: ForwardInput) -> bool:
        """Whether `launch` will wait for the steps before this one."""
        return False

    def run(self, batch: ForwardInput) -> ForwardOutput:
        """On a CPU, the next step may overwrite the output's arrays."""
        return self.launch(batch).wait()
