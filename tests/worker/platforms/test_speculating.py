"""The real scheduler against the worker's loop, on an accelerator that drafts."""

import copy
from collections import deque

import numpy as np
import pytest
from transformers import LlamaConfig

from onward_protocol.control import BatchFailure, WorkerConfig
from onward_protocol.forward import validate
from onward_protocol.requests import Submit
from onward_protocol.sampling import SamplerSettings
from onward_scheduler.scheduler import Scheduler
from onward_worker import service
from onward_worker.runner.graphs import Graphs
from tests.checkpoints import TINY_LLAMA

VOCABULARY = 24
"""So small that texts repeat, and drafts are found in them."""
NEW_TOKENS = 24
PROMPTS = [5, 40, 70, 1, 33, 20]
MAX_SEQUENCES = 4


class ScheduledEndpoint:
    """Stands in for the socket. Like the real scheduler, it keeps two batches on their way."""

    def __init__(self):
        rng, self.waiting = np.random.default_rng(0), deque()
        for index, length in enumerate(PROMPTS):
            params = SamplerSettings(NEW_TOKENS, index, temperature=(0, 0.02)[index % 2])
            prompt = rng.integers(3, VOCABULARY, length, np.int32)
            self.waiting.append(Submit(prompt, length - 1, params, request_id=index))
        self.scheduler, self.sequences = None, []

    def receive(self, limits, wait, timeout_ms):
        scheduler = self.scheduler = self.scheduler or Scheduler(limits)
        if len(scheduler.in_flight) == 2:
            return None
        if self.waiting:
            request = self.waiting.popleft()
            scheduler.submit(request)
            self.sequences.append(scheduler.sequences[request.request_id])
        if batch := scheduler.schedule():
            validate(batch, limits)
            return b"", copy.deepcopy(batch)
        if wait and not self.waiting:
            raise KeyboardInterrupt
        return None

    def answer(self, _, reply):
        assert not isinstance(reply, BatchFailure), reply
        self.scheduler.complete(copy.deepcopy(reply))

    def close(self):
        pass


def generate(folder, **options):
    """Every request's tokens, and the scheduler's statistics."""
    shape = TINY_LLAMA | {"vocab_size": VOCABULARY, "max_position_embeddings": 128}
    LlamaConfig(architectures=["LlamaForCausalLM"], **shape).save_pretrained(folder)
    options |= {"load_format": "dummy", "kv_cache_memory_bytes": 1_000_000}
    options |= {"max_num_seqs": MAX_SEQUENCES, "max_num_batched_tokens": 64}
    endpoint = ScheduledEndpoint()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(service, "WorkerEndpoint", lambda _: endpoint)
        patch.setattr(service.gc, "freeze", lambda: None)
        patch.setattr(service.host, "thread_count", lambda: 1)
        with pytest.raises(KeyboardInterrupt):
            service.serve(WorkerConfig(str(folder), "", **options))
    return [list(sequence.tokens) for sequence in endpoint.sequences], endpoint.scheduler.stats()


def test_speculation_changes_no_token_and_verifies_in_graphs(toy, tmp_path, monkeypatch):
    options = {"device": "toy", "dtype": "float32"}
    plain, _ = generate(tmp_path, draft_length=0, **options)
    assert [len(tokens) - NEW_TOKENS for tokens in plain] == PROMPTS
    assert generate(tmp_path, draft_length=None, **options)[0] == plain

    verify_steps, run = [], Graphs.run

    def watch(graphs, batch):
        toy.log.clear()
        result = run(graphs, batch)
        if batch.sampling is not None and batch.logit_rows.max() > 1:
            verify_steps.append((len(batch.token_ids), "replay" in (entry[0] for entry in toy.log)))
        return result

    monkeypatch.setattr(Graphs, "run", watch)
    fixed, stats = generate(tmp_path, draft_length=5, **options)
    assert fixed == plain
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    rows, replayed = zip(*verify_steps, strict=True)
    assert max(rows) > MAX_SEQUENCES
    assert all(replayed)
