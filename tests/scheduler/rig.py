"""A scheduler and a fake worker, joined without sockets."""

from collections import deque
from dataclasses import replace

from onward_scheduler.scheduler import Scheduler
from tests.scheduler.fake_worker import FakeWorker, Inbox
from tests.scheduler.speculating_worker import SpeculatingWorker


class Rig:
    def __init__(self, info, prefix_caching=True):
        self.scheduler, self.prefix_caching = Scheduler(info), prefix_caching
        self.worker, self.inbox = (
            (SpeculatingWorker if info.max_drafts else FakeWorker)(info),
            Inbox(),
        )
        self.batches, self.queue, self.depth = [], deque(), info.batching.batches_in_flight

    def submit(self, *requests):
        for request in requests:
            if not self.prefix_caching:
                request = replace(request, cache_scope=str(request.request_id))
            self.inbox.take(self.scheduler.submit(request))

    def launch(self):
        if len(self.queue) < self.depth and (batch := self.scheduler.schedule()):
            self.queue.append(batch)
            self.batches.append(batch)
            return True
        return False

    def answer(self):
        self.inbox.take(self.scheduler.complete(self.worker.run(self.queue.popleft())))

    def step(self):
        while self.launch():
            pass
        if busy := bool(self.queue):
            self.answer()
        return busy

    def run(self, *requests):
        """Serve these and all earlier requests to their end. Returns the batches that took."""
        first = len(self.batches)
        self.submit(*requests)
        while self.step():
            assert len(self.batches) < first + 5000, "the scheduler makes no progress"
        assert not self.scheduler.sequences, "the scheduler is stuck"
        return self.batches[first:]
