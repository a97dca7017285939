"""`onward worker`, as docs/guides/logits.md shows it."""

import dataclasses

import numpy as np
import pytest

from onward_protocol import ForwardInput, WorkerClient
from onward_protocol.errors import WorkerError
from tests.checkpoints import SMOL_135M
from tests.doc_examples import examples, run_example
from tests.launch import Command


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('worker')}/socket"
    with Command("worker", SMOL_135M, "--bind", address) as worker:
        worker.wait_for_output("onward: listening")
        yield address
        assert "Traceback" not in worker.output()


def test_the_documented_example(address):
    [example] = examples("docs/guides/logits.md", "python")
    output = run_example(example, "python", {"ipc:///tmp/onward.sock": address})
    assert output.splitlines() == ["(1, 49152)", " Paris"]


def test_both_transports_give_the_same_logits(address):
    batch = ForwardInput.from_prompts([range(100, 700), [5]], 32, all_positions=True)
    with WorkerClient(address, "shm") as shared, WorkerClient(address, "msgpack") as framed:
        first, second = shared.forward(batch).logits, framed.forward(batch).logits
    assert first.shape == (601, 49152)
    assert np.array_equal(first, second)


def test_a_bad_batch_is_refused_and_the_worker_goes_on(address):
    good = ForwardInput.from_prompts([[1, 2, 3]], 32)
    far = dataclasses.replace(good.attention, block_tables=np.full((1, 1), 2**30, np.int32))
    with WorkerClient(address) as worker:
        expected = worker.forward(good).logits
        for field, bad in [
            ("token_ids", ForwardInput.from_prompts([[49152]], 32)),
            ("block_tables", dataclasses.replace(good, attention=far)),
        ]:
            with pytest.raises(WorkerError, match=field):
                worker.forward(bad)
            assert np.array_equal(worker.forward(good).logits, expected)
