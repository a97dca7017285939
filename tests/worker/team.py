"""Real worker processes under the real scheduler, with no server. Forked, so they start quickly."""

import multiprocessing
import os
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from tqdm import tqdm

from onward_protocol.control import Transport, WorkerConfig
from onward_protocol.experts import ExpertLoad
from onward_protocol.requests import Progress, RequestFailure, Submit
from onward_protocol.transport.client import RanksClient, WorkerClient
from onward_scheduler.dp_scheduler import DPScheduler
from onward_scheduler.service import StepPipeline
from onward_worker import service
from onward_worker.distributed import rendezvous

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "onward_worker.kernels.cpu"])


class Team:
    def __init__(self, addresses, layout):
        width = layout.tensor_size
        self.workers = [
            RanksClient(addresses[first : first + width], Transport.SHM)
            for first in range(0, layout.size, width)
        ]
        self.scheduler = DPScheduler(self.workers[0].info, layout)
        server = SimpleNamespace(post=lambda _: None, stage_times=[])
        self._steps = StepPipeline(self.scheduler, self.workers, server)
        self.loads, self.failures = [], {}

    def serve(self, *requests):
        """Each request's rows: its logits, or else its tokens."""
        rows = {request.request_id: [] for request in requests}
        for request in requests:
            assert not self.scheduler.submit(request)
        while self._steps.launch() or self._steps.busy:
            for report in self._steps.collect():
                if isinstance(report, ExpertLoad):
                    self.loads.append(report)
                elif isinstance(report, RequestFailure):
                    self.failures[report.request_id] = report.reason
                elif isinstance(report, Progress):
                    output, ends = report.output, report.row_counts.cumsum()
                    values = output.tokens if output.logits is None else output.logits
                    for request_id, own in zip(
                        report.request_ids, np.split(values, ends[:-1]), strict=True
                    ):
                        rows[request_id].extend(own)
        return [np.array(own) for own in rows.values()]

    def logits(self, prompts, data_ranks):
        """Of every position, which no cached prefix can spare."""
        requests = [
            Submit(np.array(prompt, np.int32), 0, None, data_rank=rank, request_id=index)
            for index, (prompt, rank) in enumerate(zip(prompts, data_ranks, strict=True))
        ]
        return np.concatenate(self.serve(*requests))


@contextmanager
def team(model, layout, gloo=False, **options):
    options = {"device": "cpu", "draft_length": 0, "max_model_len": 256} | options
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        addresses, children = [f"ipc://{folder}/{index}" for index in range(layout.size)], []
        for index, address in enumerate(addresses):
            rank = replace(layout, index=index, rendezvous=f"{folder}/ranks")
            config = WorkerConfig(str(model), address, rank=rank, **options)
            children.append(child := FORKS.Process(target=_work, args=(config, gloo)))
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
        while not all(map(_answers, addresses)):
            assert all(child.is_alive() for child in children), children
        yield Team(addresses, layout)


def _work(config, gloo):
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    if gloo:
        rendezvous._host_identity = lambda: str(config.rank.index)
    service.serve(config)


def _answers(address):
    with suppress(TimeoutError), WorkerClient(address, Transport.MSGPACK, timeout=1):
        return True
    return False
