"""A whole step cannot be recorded, but each run of our own kernels within it can."""

from collections.abc import Callable

import torch
from torch import Tensor

from onward_worker.kernels import ops

_FEW_ROWS = 8
"""With so few, Python takes longer to launch a CPU kernel than the kernel takes to run."""

RowFunction = Callable[[Tensor], Tensor]
"""Dispatched operations only, from rows to as many others."""


class Replayer:
    """Runs one function again and again, in the type of the `stored` weights or cache."""

    def __init__(self, stored: Tensor) -> None:
        self._dtype = stored.dtype if stored.is_floating_point() else torch.float32
        used = (ops.linear, ops.rotate_and_cache, ops.attention)
        self._records = all(operation.is_recordable for operation in used)
        self._replay: RowFunction | None = None

    def run(self, function: RowFunction, rows: Tensor) -> Tensor:
        """The function's other tensors must lie where they did at the first call."""
        if rows.shape[0] > _FEW_ROWS or not self._records:
            return function(rows.to(self._dtype).contiguous()).float()
        if self._replay is None:
            self._replay = _record(function, rows.shape[1])
        return self._replay(rows)


def _record(function: RowFunction, width: int) -> RowFunction:
    from onward_worker.kernels.cpu.launching import Recording  # Only the CPU kernels need Numba.

    whole, counter = torch.empty(_FEW_ROWS, width), torch.zeros(1, dtype=torch.int64)
    recording, live = Recording(lambda: function(whole), [(whole, counter)]), counter.numpy()
    inputs, outputs = ([t[:n] for n in range(_FEW_ROWS + 1)] for t in (whole, recording.result))

    def replay(rows: Tensor) -> Tensor:
        live[0] = count = rows.shape[0]
        inputs[count].copy_(rows)
        recording.replay()
        return outputs[count].clone()

    return replay
