"""Whatever gets past the codec and validation runs, and indexes nothing outside a buffer."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward_protocol.control import TO_WORKER, WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import validate
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.requests import Submit
from onward_protocol.sampling import SamplerSettings
from onward_protocol.selection import LogitQuery
from onward_scheduler.scheduler import Scheduler
from onward_worker.kernels import platforms
from onward_worker.tasks.loading import load_runner
from tests.checkpoints import save_tiny_llama
from tests.protocol.messages import leaves
from tests.worker.batches import ints

VOCABULARY = 70
EDGES = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 7, 31, 32, 33, 63, 64, 69, 70, 2**31 - 1]


def real_batches(runner):
    """Between them they hold every group."""
    scheduler, batches = Scheduler(runner.limits), []
    processors = LogitsProcessors(
        3, 1, 1, 2, ints([4]), np.float32([3]), 2, ints([2]), np.uint8([65])
    )
    query = LogitQuery(2, ints([[1, 2]] * 4))
    for index, length in enumerate([3, 9, 12, 35, 5, 8]):
        prompt, params = ints([5] * length), SamplerSettings(4, index, 0.5, num_logprobs=1)
        if index < 4:
            own = dataclasses.replace(
                processors, grammar=processors.grammar if index == 3 else None
            )
            scheduler.submit(
                Submit(prompt, length - 1, params, own if index % 2 else None, request_id=index)
            )
        else:
            scheduler.submit(Submit(prompt, length - 4, None, query=query, request_id=index))
        while batch := scheduler.schedule():
            batches.append(copy.deepcopy(batch))
            scheduler.complete(runner.launch(batch).wait())
    groups = ("block_copy", "speculation", "guidance", "selection")
    assert all(any(getattr(batch, group) for batch in batches) for group in groups)
    return batches


def damaged(data, batch):
    header, payload = TO_WORKER.to_frames(batch)
    header = bytearray(header)
    arrays = [a for a in leaves(TO_WORKER.decode(header, payload)) if np.ndim(a) and a.size]
    for _ in range(data.draw(st.integers(1, 3))):
        if data.draw(st.integers(0, 5)):
            array = data.draw(st.sampled_from(arrays))
            value = np.array(data.draw(st.sampled_from(EDGES))).astype(array.dtype)
            array.flat[data.draw(st.integers(0, array.size - 1))] = value
        else:
            header[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    return header, payload


@pytest.mark.parametrize("kernels", ["portable, which check their bounds", "cpu"])
def test_damaged_batches_get_an_answer_or_a_clean_error(kernels, tmp_path, monkeypatch):
    if kernels != "cpu":
        plain = dataclasses.replace(platforms.detect("portable"), name="cpu")
        monkeypatch.setattr(platforms, "detect", lambda *_: plain)
    model = save_tiny_llama(tmp_path, vocab_size=VOCABULARY, max_position_embeddings=64)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 150_000}
    runner = load_runner(WorkerConfig(model, "", device="cpu", draft_length=2, **sizes))
    batches, ran = real_batches(runner), []

    @settings(max_examples=600)
    @given(st.data())
    def fuzz(data):
        frames = damaged(data, batches[data.draw(st.integers(0, len(batches) - 1))])
        try:
            batch = TO_WORKER.decode(*frames)
            validate(batch, runner.limits)
            ran.append(runner.launch(batch).wait().batch_id)
        except ProtocolError:
            pass

    with torch.inference_mode():
        fuzz()
    assert len(ran) > 50
