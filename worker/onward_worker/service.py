"""The worker's loop: receive a batch, run it, answer."""

import contextlib
import dataclasses
import gc
import sys
import time
import traceback
from collections import deque
from typing import Any

import torch

from onward_protocol.control import BatchFailure, WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput, ForwardOutput, StepTimes
from onward_protocol.limits import WorkerInfo
from onward_protocol.transport.endpoint import WorkerEndpoint
from onward_worker import host
from onward_worker.kernels import platforms
from onward_worker.loader import sizing
from onward_worker.runner.base import Launched, Runner
from onward_worker.tasks.loading import load_runner

_Pending = Launched | WorkerInfo | BatchFailure


def serve(config: WorkerConfig) -> None:
    torch.set_num_threads(host.thread_count())
    with contextlib.closing(WorkerEndpoint(config.address)) as endpoint, torch.inference_mode():
        runner = load_runner(config)
        runtime = platforms.detect(config.device).runtime
        host.return_freed_memory()
        gc.freeze()
        gc.enable()
        if config.standalone:
            print(f"onward: listening on {config.address}", file=sys.stderr)
        in_flight: deque[tuple[bytes, _Pending, float]] = deque()
        last_answered, is_first_rank = 0.0, config.rank.tensor_rank == 0
        # A signal that comes just as ZeroMQ starts to wait is acted on only when the wait ends.
        timeout_ms = 1000 if config.standalone else None

        def answer_oldest() -> None:
            nonlocal last_answered
            client, answer, started = in_flight.popleft()
            started = max(started, last_answered)
            reply = _timed(answer, started) if isinstance(answer, Launched) else answer
            if not is_first_rank and isinstance(reply, ForwardOutput):
                # The first rank's answer is the same, which the tokens prove.
                reply = ForwardOutput(reply.batch_id, tokens=reply.tokens)
            endpoint.answer(client, reply)
            last_answered = time.perf_counter()

        while True:
            # While a step runs, watch both the device and the socket: the next batch usually
            # arrives meanwhile, and must be launched before this one ends. That keeps a core busy.
            if delivery := endpoint.receive(
                runner.limits, wait=not in_flight, timeout_ms=timeout_ms
            ):
                client, message = delivery
                if isinstance(message, ForwardInput):
                    while in_flight and runner.will_wait(message):
                        answer_oldest()
                    started = time.perf_counter()
                    in_flight.append((client, _launch(runner, message, runtime), started))
                else:
                    in_flight.append((client, message, 0))
            while len(in_flight) > 1 or (in_flight and _is_ready(in_flight[0][1])):
                answer_oldest()


def _launch(runner: Runner, batch: ForwardInput, runtime: Any) -> Launched | BatchFailure:
    try:
        return runner.launch(batch)
    except ProtocolError as error:
        return BatchFailure(batch.meta.batch_id, str(error))
    except Exception as error:
        if sizing.is_out_of_memory(error):
            return BatchFailure(batch.meta.batch_id, sizing.OUT_OF_MEMORY)
        traceback.print_exc()
        runtime.synchronize()  # A device that has faulted raises again, and ends this process.
        return BatchFailure(batch.meta.batch_id, f"the step failed: {error}")


def _timed(launched: Launched, started: float) -> ForwardOutput:
    output = launched.wait()
    times = StepTimes(
        launched.draft_seconds, launched.guidance_seconds, time.perf_counter() - started
    )
    return dataclasses.replace(output, times=times)


def _is_ready(answer: _Pending) -> bool:
    return not isinstance(answer, Launched) or answer.is_done()
