"""The real scheduler process, between a socket that plays the server and a fake worker."""

import subprocess
import tempfile
from contextlib import ExitStack, closing

import psutil
import pytest
import zmq

from onward_protocol.control import BatchFailure, Transport
from onward_protocol.forward import PENDING, ForwardInput
from onward_protocol.requests import (
    FROM_SCHEDULER,
    TO_SCHEDULER,
    Cancel,
    PrefillStart,
    SchedulerConfig,
    SchedulerStats,
    StageTimes,
)
from onward_protocol.runtime import process
from onward_protocol.transport.endpoint import WorkerEndpoint
from tests.scheduler.fake_worker import FakeWorker, Inbox, generate, limits, logits, undisturbed


class Surroundings:
    def __init__(self, server, endpoint, child):
        self.server, self.endpoint, self.child = server, endpoint, child
        self.worker, self.inbox = FakeWorker(limits(max_num_batched_tokens=16)), Inbox()
        self.ready, self.stats, self.notices = False, [], []

    def send(self, *messages):
        for message in messages:
            self.server.send_multipart(TO_SCHEDULER.to_frames(message))

    def next_batch(self):
        return self.endpoint.receive(self.worker.info)

    def run_until(self, done, *, answer=True):
        for _ in range(30_000):
            if done():
                return
            assert self.child.poll() is None
            if answer and (delivery := self.endpoint.receive(self.worker.info, wait=False)):
                client, message = delivery
                is_batch = isinstance(message, ForwardInput)
                self.endpoint.answer(client, self.worker.run(message) if is_batch else message)
            if self.server.poll(1):
                self._take(FROM_SCHEDULER.decode(self.server.recv(), self.server.recv()))
        pytest.fail("the scheduler never got there")

    def _take(self, message):
        if not self.ready:
            assert message == self.worker.info
            self.ready = True
        elif isinstance(message, SchedulerStats):
            self.stats.append(message)
        elif isinstance(message, PrefillStart | StageTimes):
            self.notices.append(message)
        else:
            self.inbox.take([message])


@pytest.fixture(params=list(Transport))
def world(request):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        config = SchedulerConfig(f"ipc://{folder}/s", (f"ipc://{folder}/w",), request.param)
        server = stack.enter_context(zmq.Context.instance().socket(zmq.PAIR))
        server.setsockopt(zmq.LINGER, 0)
        server.bind(config.server_address)
        command = process.command("onward_scheduler", config, folder)
        child = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        endpoint = stack.enter_context(closing(WorkerEndpoint(config.worker_addresses[0])))
        surroundings = Surroundings(server, endpoint, child)
        surroundings.run_until(lambda: surroundings.ready)
        yield surroundings


def test_serves_every_kind_of_request_beside_bad_ones(world):
    prompt = [0, 1, 2] * 9
    good = [
        generate(0, prompt, 20),
        generate(1, prompt, 20, seed=1, stop_token_ids=(2,)),
        generate(2, prompt, 0, first_row=0),
        generate(3, [1], 0),
        logits(4, prompt, 3),
    ]
    world.send(generate(5, [], 1), *good, generate(6, [1], 1, top_p=2), Cancel(99))
    world.run_until(lambda: len(world.inbox.endings) == 7)
    for request in good:
        assert world.inbox.outcome(request) == undisturbed(request)
    assert "empty" in world.inbox.endings[5]
    assert "top_p" in world.inbox.endings[6]


def test_reports_admissions_and_the_stages_of_each_step(world):
    for request_id in range(2):
        world.send(generate(request_id, [1] * 10, 2))
        world.run_until(lambda: len(world.inbox.endings) > request_id)  # noqa: B023
    admissions = [n for n in world.notices if isinstance(n, PrefillStart)]
    assert [(n.request_ids.item(), n.positions.item()) for n in admissions] == [(0, 0), (1, 9)]
    timed = [n.seconds for n in world.notices if isinstance(n, StageTimes)]
    assert sum(map(len, timed)) == world.stats[-1].steps == 4


def test_next_batch_is_queued_before_this_one_is_answered(world):
    world.send(generate(0, [1, 2], 5))
    assert world.next_batch().message.token_ids.tolist() == [1, 2]
    assert world.next_batch().message.token_ids.tolist() == [PENDING]


def test_stats_keep_coming_during_a_slow_step(world):
    world.send(generate(0, [1, 2], 5))
    world.run_until(lambda: len(world.stats) == 3, answer=False)
    assert {(stats.running, stats.steps) for stats in world.stats} == {(1, 2)}


def test_cancel_frees_the_cache(world):
    world.send(generate(0, [1], 255))
    world.run_until(lambda: world.inbox.rows)
    world.send(Cancel(0))
    world.run_until(lambda: world.stats[-1].running == 0)
    assert world.stats[-1].cache_usage == 0
    assert not world.inbox.endings


def test_a_failed_batch_ends_it_with_the_reason(world):
    world.send(generate(0, [1] * 10, 1))
    client, batch = world.next_batch()
    world.endpoint.answer(client, BatchFailure(batch.meta.batch_id, "out of memory"))
    assert world.child.wait(30) == process.EXPLAINED_EXIT


def test_is_titled_and_ends_with_its_parent(world):
    assert psutil.Process(world.child.pid).cmdline()[0] == "onward-scheduler"
    world.child.stdin.close()
    assert world.child.wait(30) == 0
