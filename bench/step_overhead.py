"""What a step costs outside the model: the protocol one way, and the scheduler.

Run as `python bench/step_overhead.py`. Figures are medians, in microseconds.
"""

import multiprocessing
import statistics
import tempfile
from contextlib import closing
from time import perf_counter_ns

import numpy as np
import typer

from onward_protocol.control import Transport
from onward_protocol.forward import ForwardInput, ForwardOutput, ForwardType
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Submit
from onward_protocol.sampling import SamplerSettings
from onward_protocol.transport.client import WorkerClient
from onward_protocol.transport.endpoint import WorkerEndpoint
from onward_scheduler.scheduler import Scheduler

CONTEXT = 2000
STEPS = 320
ROUND_TRIPS = 3000
LIMITS = WorkerInfo(
    vocab_size=49152,
    max_model_len=8192,
    block_size=32,
    num_blocks=32768,
    resident_blocks=1024,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    max_logit_rows=256,
    max_drafts=15,
)
RANDOM = np.random.default_rng(0)


def tokens(count: int) -> np.ndarray:
    return RANDOM.integers(1, LIMITS.vocab_size, count, np.int32)


def answer(batch: ForwardInput) -> ForwardOutput:
    return ForwardOutput(batch.meta.batch_id, tokens=tokens(batch.logit_rows.sum()))


def decoding(sequences: int) -> tuple[Scheduler, ForwardInput]:
    """A scheduler whose sequences all decode, and the one batch that it has in flight."""
    scheduler = Scheduler(LIMITS)
    for index in range(sequences):
        prompt = tokens(CONTEXT - index % LIMITS.block_size)
        sampling = SamplerSettings(1000, seed=index, temperature=0.7, stop_token_ids=(0,))
        scheduler.submit(Submit(prompt, len(prompt) - 1, sampling, request_id=index))
    batch = scheduler.schedule()
    while batch.meta.forward_type != ForwardType.DECODE:
        previous, batch = batch, scheduler.schedule()
        scheduler.complete(answer(previous))
    assert batch.meta.num_sequences == sequences
    return scheduler, batch


def time_scheduler(sequences: int) -> float:
    """Build the next batch, then take the result of the one before."""
    scheduler, batch = decoding(sequences)
    times = []
    for _ in range(STEPS):
        output = answer(batch)
        start = perf_counter_ns()
        batch = scheduler.schedule()
        scheduler.complete(output)
        scheduler.stats()
        times.append(perf_counter_ns() - start)
    return statistics.median(times) / 1000


def report_arrivals(address: str) -> None:
    """Answer each batch with the time at which it was viewed and validated, as its id."""
    with closing(WorkerEndpoint(address)) as endpoint:
        while True:
            client, message = endpoint.receive(LIMITS)
            if isinstance(message, ForwardInput):
                message = ForwardOutput(perf_counter_ns())
            endpoint.answer(client, message)


def time_delivery(address: str, transport: Transport, sequences: int) -> float:
    """From before encoding to after validation. The two processes share one monotonic clock."""
    _, batch = decoding(sequences)
    times = []
    with WorkerClient(address, transport) as client:
        for _ in range(ROUND_TRIPS):
            start = perf_counter_ns()
            times.append(client.forward(batch).batch_id - start)
    return statistics.median(times) / 1000


def main() -> None:
    print(f"{'':20}{'256 sequences':>16}{'1 sequence':>16}")
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/worker"
        spawn = multiprocessing.get_context("spawn")
        receiver = spawn.Process(target=report_arrivals, args=(address,), daemon=True)
        receiver.start()
        for transport in Transport:
            many, one = (time_delivery(address, transport, count) for count in (256, 1))
            print(f"{f'delivery, {transport}':20}{many:16.0f}{one:16.0f}")
        receiver.terminate()
    print(f"{'scheduler':20}{time_scheduler(256):16.0f}{time_scheduler(1):16.0f}")


if __name__ == "__main__":
    typer.run(main)
