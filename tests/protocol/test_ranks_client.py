"""The answers of several ranks become one for each data rank. The test plays the workers."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from onward_protocol.control import BatchFailure, Transport
from onward_protocol.errors import WorkerError
from onward_protocol.forward import ForwardOutput
from onward_protocol.transport.client import RanksClient, receive_all
from onward_protocol.transport.endpoint import WorkerEndpoint
from tests.protocol.messages import LIMITS, contents, ints, mixed_batch

BATCH_ID = mixed_batch().meta.batch_id


class TensorRanks:
    """Real endpoints, and a client that has sent them one batch."""

    def __init__(self, addresses, transport, stack):
        self.endpoints = [stack.enter_context(closing(WorkerEndpoint(at))) for at in addresses]
        with ThreadPoolExecutor(1) as thread:
            connecting = thread.submit(RanksClient, addresses, transport)
            for endpoint in itertools.cycle(self.endpoints):
                if delivery := endpoint.receive(LIMITS, timeout_ms=1):
                    endpoint.answer(*delivery)
                if connecting.done():
                    break
        self.client = connecting.result()
        for rank in self.client.ranks:
            stack.enter_context(rank)
        self.client.send(mixed_batch())

    def answer(self, rank, reply):
        client, batch = self.endpoints[rank].receive(LIMITS)
        assert contents(batch) == contents(mixed_batch())
        self.endpoints[rank].answer(client, reply)


@pytest.fixture(params=list(Transport))
def start(request):
    # pytest's own temporary paths can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        addresses = (f"ipc://{folder}/{number}" for number in itertools.count())
        yield lambda size: TensorRanks([next(addresses) for _ in range(size)], request.param, stack)


def answered(start, *tokens):
    ranks = start(len(tokens))
    for rank, own in reversed(list(enumerate(tokens))):
        ranks.answer(rank, ForwardOutput(BATCH_ID, tokens=own and ints(own)))
    return ranks.client


def test_each_data_rank_gives_one_answer(start):
    first, second = receive_all([answered(start, [1, 2], [1, 2]), answered(start, None, None)])
    assert (first.tokens.tolist(), second.tokens) == ([1, 2], None)


def test_tensor_ranks_must_sample_the_same_tokens(start):
    with pytest.raises(WorkerError, match="ranks 0 and 2 sampled different tokens"):
        receive_all([answered(start, [1, 2], [1, 2], [1, 3])])


def test_tensor_ranks_must_answer_the_same_batch(start):
    ranks = start(2)
    for rank in range(2):
        ranks.answer(rank, ForwardOutput(BATCH_ID + rank))
    with pytest.raises(WorkerError, match="answered different batches"):
        receive_all([ranks.client])


def test_a_failure_is_heard_while_an_earlier_rank_is_silent(start):
    ranks = start(2)
    ranks.answer(1, BatchFailure(BATCH_ID, "out of memory"))
    with pytest.raises(WorkerError, match="out of memory"):
        receive_all([ranks.client])
