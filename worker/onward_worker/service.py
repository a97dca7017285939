"""The worker's loop: receive a batch, run it, answer."""

import contextlib
import gc
import traceback

import torch

from onward_protocol.control import BatchFailure, WorkerConfig
from onward_protocol.endpoint import WorkerEndpoint
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_worker import host
from onward_worker.loading import load_runner
from onward_worker.runner.text import TextRunner


def serve(config: WorkerConfig) -> None:
    torch.set_num_threads(host.thread_count())
    with contextlib.closing(WorkerEndpoint(config.address)) as endpoint, torch.inference_mode():
        runner = load_runner(config)
        gc.freeze()
        while delivery := endpoint.receive(runner.limits):
            client, message = delivery
            reply = _run(runner, message) if isinstance(message, ForwardInput) else message
            endpoint.answer(client, reply)


def _run(runner: TextRunner, batch: ForwardInput) -> ForwardOutput | BatchFailure:
    try:
        return runner.run(batch)
    except Exception as error:
        traceback.print_exc()
        return BatchFailure(batch.meta.batch_id, f"the step failed: {error}")
