"""The worker's loop: receive a batch, run it, answer."""

import contextlib
import gc
import traceback
from collections import deque

import torch

from onward_protocol.control import BatchFailure, WorkerConfig, WorkerInfo
from onward_protocol.endpoint import WorkerEndpoint
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput
from onward_worker import host, sizing
from onward_worker.loading import Runner, load_runner
from onward_worker.runner.text import Launched

Answer = Launched | WorkerInfo | BatchFailure


def serve(config: WorkerConfig) -> None:
    torch.set_num_threads(host.thread_count())
    with contextlib.closing(WorkerEndpoint(config.address)) as endpoint, torch.inference_mode():
        runner = load_runner(config)
        host.return_freed_memory()
        gc.freeze()
        owed: deque[tuple[bytes, Answer]] = deque()
        while True:
            # While a step runs, watch both the device and the socket: the next batch usually
            # arrives meanwhile, and must be launched before this one ends.
            if delivery := endpoint.receive(runner.limits, wait=not owed):
                client, message = delivery
                answer = _launch(runner, message) if isinstance(message, ForwardInput) else message
                owed.append((client, answer))
            while len(owed) > 1 or (owed and _is_ready(owed[0][1])):
                client, answer = owed.popleft()
                endpoint.answer(client, answer.wait() if isinstance(answer, Launched) else answer)


def _launch(runner: Runner, batch: ForwardInput) -> Launched | BatchFailure:
    """An error that a device raises later, from a running step, is fatal to its process."""
    try:
        return runner.launch(batch)
    except ProtocolError as error:
        return BatchFailure(batch.meta.batch_id, str(error))
    except Exception as error:
        if sizing.is_out_of_memory(error):
            return BatchFailure(batch.meta.batch_id, sizing.OUT_OF_MEMORY)
        traceback.print_exc()
        return BatchFailure(batch.meta.batch_id, f"the step failed: {error}")


def _is_ready(answer: Answer) -> bool:
    return not isinstance(answer, Launched) or answer.is_done()
