"""An engine over replicas in this process: the real scheduler, and a fake worker."""

import asyncio
from types import SimpleNamespace

from onward.engine.engine import Engine
from onward.engine.request import Caller, Usage
from onward.engine.stream import RequestStream
from onward.options import ModelOptions
from onward.replicas.replica import ReplicaLost
from onward_protocol.limits import Task
from onward_protocol.requests import Cancel
from onward_scheduler.scheduler import Scheduler
from tests.scheduler.fake_worker import FakeWorker, limits

LIMITS = limits(max_num_seqs=4, max_num_batched_tokens=8)
LETHAL = 4
"""A batch that holds this token crashes its replica."""


class FakeReplica:
    def __init__(self):
        self.scheduler, self.worker = Scheduler(LIMITS), FakeWorker(LIMITS)

    def send(self, message):
        if isinstance(message, Cancel):
            self.scheduler.cancel(message.request_id)
        else:
            assert not self.scheduler.submit(message)


def engine_with(max_queued=100, **options):
    config = ModelOptions("fake", **options).replica_config()
    return Engine(SimpleNamespace(config=config), "fake", True, max_queued)


class World:
    """Plays the supervisor. A replica that crashes is back after `downtime` steps."""

    def __init__(self, max_queued=100, replicas=1, downtime=3):
        self.engine, self.downtime = engine_with(max_queued, data_parallel_size=replicas), downtime
        self.replicas, self.crashes, self._down = [None] * replicas, [], {}
        for index in range(replicas):
            self.start(index)

    def start(self, index):
        self.replicas[index] = FakeReplica()
        self.engine.on_ready(index, self.replicas[index], LIMITS)

    def crash(self, index=0, crashed=True, cut_off=False):
        self.crashes.append(index)
        self.replicas[index], self._down[index] = None, self.downtime
        self.engine.on_loss(index, ReplicaLost("lost", crashed=crashed, cut_off=cut_off))

    def step(self):
        for index, replica in enumerate(self.replicas):
            if replica:
                self._step(index, replica.scheduler, replica.worker)
            else:
                self._down[index] -= 1
                if self._down[index] <= 0:
                    self.start(index)

    def is_idle(self):
        busy = any(map(self.engine.is_busy, range(len(self.replicas))))
        return not busy and not any(r and r.scheduler.sequences for r in self.replicas)

    def _step(self, index, scheduler, worker):
        if batch := scheduler.schedule():
            if start := scheduler.in_flight[-1].prefill_start():
                self.engine.on_message(index, start)
            if LETHAL in batch.token_ids:
                self.crash(index)
            else:
                for report in scheduler.complete(worker.run(batch)):
                    self.engine.on_message(index, report)


def stream_of(engine, caller=None, reservation=None):
    caller = caller or Caller()
    return RequestStream(
        engine, caller, Task.GENERATE, Usage(), outputs=1, reservation=reservation, nbytes=0
    )


async def read(world, request, rng):
    """As `undisturbed` gives it. The reader dawdles now and then."""
    rows = []
    async with stream_of(world.engine, Caller(tenant=rng.choice("ab"))) as stream:
        await stream.submit([(0, request)])
        while True:
            for _ in range(rng.choice([0, 0, 12])):
                await asyncio.sleep(0)
            for _, output, span, finish in await anext(stream):
                if output.tokens is None:
                    rows += [(None, output.logits[row, 0]) for row in span]
                else:
                    rows += [(output.tokens[row], output.logprobs.chosen[row]) for row in span]
                if finish:
                    return rows, finish
