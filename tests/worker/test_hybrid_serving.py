"""A hybrid model under the real scheduler: nothing that befalls a request changes its answer."""

import copy
import dataclasses
import random
import time
from collections import Counter, deque

import numpy as np
import pytest
from llguidance import LLMatcher

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import validate
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.limits import BatchingLimits
from onward_protocol.requests import Progress, Submit
from onward_protocol.sampling import DEFERRED, SamplerSettings
from onward_scheduler.scheduler import Scheduler
from onward_worker.tasks.generate.guidance.processors import ProcessorState
from onward_worker.tasks.generate.speculation.drafters import ModelDrafter, NgramDrafter
from onward_worker.tasks.generate.speculation.drafts import Chain
from onward_worker.tasks.loading import load_runner
from tests.worker.batches import ints, make_batch
from tests.worker.hybrid import save_tiny_hybrid

EOS, SLOTS = 2, 4
GRAMMAR = np.frombuffer(LLMatcher.grammar_from_regex("(ab|a|b| cat){60}").encode(), np.uint8)


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    """By draft length."""
    model = save_tiny_hybrid(tmp_path_factory.mktemp("hybrid"))
    options = {"device": "cpu", "max_model_len": 256, "max_num_seqs": SLOTS}
    options |= {"max_num_batched_tokens": 256, "kv_cache_memory_bytes": 8_000_000}
    return {n: load_runner(WorkerConfig(model, "", draft_length=n, **options)) for n in (0, 15)}


class Served:
    """Each request's rows, as bytes. Two batches are in flight."""

    def __init__(self, runner, **limits):
        self.runner, self.limits = runner, dataclasses.replace(runner.limits, **limits)
        self.scheduler, self.batches, self.rows = Scheduler(self.limits), deque(), {}

    def submit(self, request):
        self.rows[request.request_id] = []
        assert not self.scheduler.submit(request)

    def step(self):
        while len(self.batches) < BatchingLimits().batches_in_flight and (
            batch := self.scheduler.schedule()
        ):
            validate(batch, self.limits)
            self.batches.append(batch)
        if not self.batches:
            assert not self.scheduler.sequences, "the scheduler is stuck"
            return False
        output = copy.deepcopy(self.runner.launch(self.batches.popleft()).wait())
        for report in self.scheduler.complete(output):
            assert isinstance(report, Progress), report
            for row, request_id in enumerate(report.request_ids.repeat(report.row_counts)):
                self.rows[request_id].append(row_of(report.output, row))
        return True

    def run(self, *requests):
        """Returns how many tokens came from the cache."""
        before = self.scheduler.stats().prefix_hit_tokens
        for each in requests:
            self.submit(each)
        while self.step():
            pass
        return self.scheduler.stats().prefix_hit_tokens - before


def row_of(output, row):
    if output.tokens is None:
        return hash(output.logits[row].tobytes())
    return output.tokens.item(row), output.logprobs.chosen.item(row)


def alone(runners, request):
    served = Served(runners[0])
    served.run(request)
    return served.rows[request.request_id]


def text(seed, length):
    return random.Random(seed).choices(range(300, 330), k=length)


def request(index, prompt, new_tokens=3, first_row=None, temperature=1.0, **processors):
    params = SamplerSettings(new_tokens, index, temperature, num_logprobs=0, stop_token_ids=(EOS,))
    processors = (
        LogitsProcessors(len(prompt), stop_tokens=ints([EOS]), **processors) if processors else None
    )
    return Submit(
        ints(prompt),
        len(prompt) - 1 if first_row is None else first_row,
        params,
        processors,
        request_id=index,
    )


def random_request(index, rng):
    shared = text(rng.randrange(2), rng.choice([0, 0, 32, 64, 70, 100]))
    prompt = shared + text(rng.randrange(9), rng.choice([1, 1, 2, 31, 32, 33, 50]))
    some_row = rng.randrange(len(prompt))
    if rng.random() < 0.15:
        return Submit(ints(prompt), max(some_row, len(prompt) - 9), None, request_id=index)
    few = {"bias_tokens": ints([300, 301]), "biases": np.float32([12, 12])}  # So that text repeats.
    kind = rng.choice([{}, {}, {"first_row": some_row}, few, *[{"grammar": GRAMMAR}] * 2])
    return request(
        index, prompt, rng.choice([1, 8, 40, 40]), temperature=rng.choice([0, 1]), **kind
    )


def serve_at_random(runners, drafts, seed):
    """Requests come and are cancelled at random, under tight limits. Returns the statistics."""
    rng = random.Random(seed)
    limits = {"num_blocks": rng.choice([8, 9, 40]), "num_states": 1 + SLOTS + rng.choice([1, 4])}
    served = Served(runners[drafts], max_num_batched_tokens=rng.choice([7, 45, 256]), **limits)
    requests, cancelled = [random_request(index, rng) for index in range(10)], set()
    for each in requests:
        served.submit(each)
        for _ in range(rng.choice([0, 0, 1, 6])):
            served.step()
        if rng.random() < 0.1:
            cancelled.add(victim := rng.randint(0, each.request_id))
            served.scheduler.cancel(victim)
    served.run()
    for each in requests:
        rows, expected = served.rows[each.request_id], alone(runners, each)
        assert rows == (expected[: len(rows)] if each.request_id in cancelled else expected), seed
    return dataclasses.asdict(served.scheduler.stats())


@pytest.fixture
def seen(runners, monkeypatch):
    """Defers a grammar's rows at random, and counts those and the fate of each draft."""
    counts, rng, mask, accept = Counter(), random.Random(0), ProcessorState.mask, Chain.accept

    def mask_or_defer(state, _):
        if state._deferred_length is None and rng.random() < 0.1:
            state._deferred_length = state.length
            counts["deferred"] += 1
            return DEFERRED
        return mask(state, time.monotonic() + 60)

    def count_drafts(chain, samples):
        accepted = accept(chain, samples)
        for index, (_, rates) in enumerate(chain.drafts[: accepted + 1]):
            counts[NgramDrafter if len(rates) == 1 else ModelDrafter, index < accepted] += 1
        return accepted

    monkeypatch.setattr(ProcessorState, "mask", mask_or_defer)
    monkeypatch.setattr(Chain, "accept", count_drafts)
    # Left alone, the drafter with the better record would make every draft.
    monkeypatch.setattr(ModelDrafter, "acceptance", lambda *_: rng.choice([0.01, 1]))
    return counts


@pytest.mark.parametrize("drafts", [0, 15])
def test_batched_requests_get_the_answers_that_each_gets_alone(runners, seen, drafts):
    for seed in range(3):
        seen.update(serve_at_random(runners, drafts, seed))
    assert all(seen[event] for event in ("preemptions", "prefix_hit_tokens", "deferred")), seen
    for drafter in (NgramDrafter, ModelDrafter) if drafts else ():
        assert min(seen[drafter, True], seen[drafter, False]) > 0, seen


def assert_hits(runners, waves, hits, saved_states=4):
    served = Served(runners[15], num_states=1 + SLOTS + saved_states)
    assert [served.run(*wave) for wave in waves] == hits
    for each in (each for wave in waves for each in wave):
        assert served.rows[each.request_id] == alone(runners, each)


def test_a_second_turn_resumes_at_the_first_prompts_last_block(runners):
    first = request(0, text(0, 70), new_tokens=30)
    answer = [token for token, _ in alone(runners, first)]
    assert_hits(runners, [[first], [request(1, text(0, 70) + answer + text(1, 9))]], [0, 64])


def test_choices_prefill_their_prompt_once(runners):
    assert_hits(runners, [[request(index, text(0, 100)) for index in range(3)]], [2 * 96])


def test_a_system_prompt_is_saved_by_the_second_request_that_has_it(runners):
    requests = [request(index, text(9, 70) + text(index, 40)) for index in range(4)]
    assert_hits(runners, [[each] for each in requests], [0, 0, 64, 64])
    assert_hits(runners, [requests], [2 * 64])


def test_the_least_recently_used_state_is_evicted(runners):
    waves = [[request(index, text(seed, 40))] for index, seed in enumerate([0, 1, 0, 2, 0, 1, 1])]
    assert_hits(runners, waves, [0, 0, 32, 0, 32, 0, 32], saved_states=2)


def test_a_state_whose_block_is_gone_is_reused_before_fresh_memory(runners):
    served, used = Served(runners[0], num_blocks=3), set()
    for index in range(4):
        served.run(request(index, text(index, 40)))
        used |= {block.saved_state for block in served.scheduler.kv_cache.pool._idle} - {0}
    assert len(used) == 1


def test_a_state_is_not_asked_to_give_tokens_back(runners):
    runners[0].launch(make_batch([[5, 6, 7]], [0], [[1]]))
    with pytest.raises(ProtocolError, match="recurrent state"):
        runners[0].launch(make_batch([[7]], [2], [[1]]))
