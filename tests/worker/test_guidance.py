"""Logits processors and selections, through the real scheduler and worker, against references."""

import copy
import dataclasses
import random
import re
import threading
import weakref
from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from llguidance import LLMatcher, LLTokenizer

from onward_protocol import ForwardInput
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import validate
from onward_protocol.guidance import Guidance, LogitsProcessors
from onward_protocol.requests import Progress, Submit
from onward_protocol.sampling import SamplerSettings
from onward_protocol.selection import LogitQuery
from onward_scheduler.scheduler import Scheduler
from onward_worker.kernels import ops
from onward_worker.tasks.generate import speculation
from onward_worker.tasks.generate.guidance import matching
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.drafts import Chain
from onward_worker.tasks.generate.speculation.planner import StepCosts
from onward_worker.tasks.loading import load_runner
from tests.checkpoints import save_tiny_llama
from tests.worker.batches import ints, make_batch, sampled, sampling_rows

EOS, NEW_TOKENS = 2, 20
REPEATING = r"(ab|abab|a|b| cat| dog){6,30}\."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return LLTokenizer(Path(model, "tokenizer.json").read_text(), eos_token=EOS)


@pytest.fixture(scope="module")
def runners(model):
    """By draft length. The cache is so small that sequences are preempted."""
    config = {"device": "cpu", "max_model_len": 96, "max_num_batched_tokens": 40}
    config |= {"kv_cache_memory_bytes": 150_000}
    return {n: load_runner(WorkerConfig(model, "", draft_length=n, **config)) for n in (0, 4)}


def request(index, prompt, temperature=0.0, pattern=None, bias=None, **processors):
    if pattern:
        processors["grammar"] = np.frombuffer(
            LLMatcher.grammar_from_regex(pattern).encode(), np.uint8
        )
    if bias:
        processors |= {"bias_tokens": ints(list(bias)), "biases": np.float32(list(bias.values()))}
    params = SamplerSettings(NEW_TOKENS, index, temperature, num_logprobs=0, stop_token_ids=(EOS,))
    processors = (
        LogitsProcessors(len(prompt), stop_tokens=ints([EOS]), **processors) if processors else None
    )
    return Submit(ints(prompt), len(prompt) - 1, params, processors, request_id=index)


def serve(runner, requests, after_step=lambda rows: None):
    """Each request's rows as (output, row), or else why it failed. Two batches are in flight."""
    scheduler, batches = Scheduler(runner.limits), deque()
    rows = {request.request_id: [] for request in requests}
    for each in requests:
        assert not scheduler.submit(each)
    while scheduler.sequences or scheduler.kv_cache.slots.vacated or batches:
        while len(batches) < 2 and (batch := scheduler.schedule()):
            validate(batch, runner.limits)
            batches.append(batch)
        for report in scheduler.complete(copy.deepcopy(runner.launch(batches.popleft()).wait())):
            if isinstance(report, Progress):
                for row, request_id in enumerate(report.request_ids.repeat(report.row_counts)):
                    rows[request_id].append((report.output, row))
            else:
                rows[report.request_id] = report.reason
        after_step(rows)
    return rows


def tokens_of(rows):
    return [output.tokens.item(row) for output, row in rows]


def logits_of(runner, tokens):
    batch = ForwardInput.from_prompts([tokens], runner.limits.block_size, all_positions=True)
    return torch.tensor(runner.launch(batch).wait().logits)


def check_against_reference(runner, tokenizer, request, rows):
    prompt, generated = request.prompt.tolist(), tokens_of(rows)
    assert len(generated) == NEW_TOKENS or generated[-1] == EOS
    processors = request.logits_processors or LogitsProcessors(len(prompt))
    matcher = processors.grammar is not None and LLMatcher(
        tokenizer, processors.grammar.tobytes().decode()
    )
    raw = logits_of(runner, prompt + generated[:-1])[len(prompt) - 1 :]
    for step, (logits, token) in enumerate(zip(raw.clone(), generated, strict=True)):
        seen = torch.tensor(sorted({*prompt, *generated[:step]}))
        penalty = processors.repetition_penalty
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        logits[processors.bias_tokens] += torch.tensor(processors.biases)
        for earlier, count in Counter(generated[:step]).items():
            logits[earlier] -= processors.presence_penalty + count * processors.frequency_penalty
        if step < processors.min_tokens:
            logits[EOS] = -1e6
        if processors.allowed_tokens is not None:
            logits[np.setdiff1d(range(len(logits)), processors.allowed_tokens)] = -1e9
        if matcher:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            logits[allowed == 0] = -1e9
            matcher.consume_token(token)
        settings = {"temperature": request.sampling.temperature, "seed": request.sampling.seed}
        row = sampling_rows(1, row_positions=len(prompt) + step, **settings)
        assert token == ops.sample(logits[None], row).item()
        output, index = rows[step]
        logprob = raw[step].log_softmax(0)[token].item()
        assert output.logprobs.chosen[index] == pytest.approx(logprob, 1e-4)


def mixed_requests(seed):
    rng = random.Random(seed)
    few = {token: rng.uniform(8, 9) for token in range(300, 304)}  # So that drafts are found.
    kinds = [
        {},
        {"bias": few},
        {"bias": few, "presence_penalty": 0.7},
        {"bias": few, "frequency_penalty": 0.4},
        {"repetition_penalty": 0.2},
        {"bias": {EOS: 100, **few}, "min_tokens": 7},
        {"pattern": REPEATING},
        {"pattern": REPEATING, "frequency_penalty": -0.5, "min_tokens": 10},
        {"pattern": "yes|no", "min_tokens": 10},
        {"pattern": "[ab]*", "bias": {EOS: 3}},
        {"allowed_tokens": ints([400, 401, 402]), "bias": few, "frequency_penalty": 0.4},
        {"allowed_tokens": ints([EOS, 300]), "bias": {EOS: 100}, "min_tokens": 7},
        {"allowed_tokens": ints([EOS]), "min_tokens": 7},
        {"allowed_tokens": ints(range(60, 100)), "pattern": "[a-z]*"},
    ]
    stem = rng.choices(range(290, 310), k=20)
    return [
        request(index, stem[: rng.randint(1, 20)], rng.choice([0, 0.8]), **kind)
        for index, kind in enumerate(rng.sample(kinds, len(kinds)))
    ]


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("drafts", [0, 4])
def test_logits_processors_give_the_reference_tokens(runners, tokenizer, monkeypatch, drafts, slow):
    if slow:  # Every mask is made in the background, and nothing waits for it.
        for name in ("MASK", "LONE_MASK", "PATIENCE", "LONE_PATIENCE"):
            monkeypatch.setattr(f"onward_worker.tasks.generate.guidance.sampler._{name}_SECONDS", 0)
    requests = mixed_requests(drafts + slow)
    served = serve(runners[drafts], requests)
    for each in requests:
        check_against_reference(runners[0], tokenizer, each, served[each.request_id])


@pytest.mark.parametrize(("row_seconds", "drafts"), [(0.001, True), (10, False)])
def test_auto_drafts_under_a_grammar_if_that_pays(
    model, runners, tokenizer, monkeypatch, row_seconds, drafts
):
    """On a clock that only the target's steps advance, by known costs."""
    clock, accepted = [0.0], []

    def seconds(rows):
        return 1 + row_seconds * (rows - 1)

    def measure(runner):
        scale = 1 if runner._guided else 0.1
        return StepCosts({rows: scale * seconds(rows) for rows in (1, 32)}, 0.0, 0.0)

    def launch(batch):
        clock[0] += seconds(len(batch.token_ids))
        return TextRunner.launch(auto._runner, batch)

    def accept(chain, samples, original=Chain.accept):
        accepted.append(original(chain, samples))
        return accepted[-1]

    monkeypatch.setattr(StepCosts, "measure", measure)
    monkeypatch.setattr(Chain, "accept", accept)
    for module in (speculation.runner, speculation.drafters):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    auto = load_runner(WorkerConfig(model, "", device="cpu", max_model_len=96))
    auto._runner.launch = launch
    only_a = ints(tokenizer.tokenize_str("a"))
    constrained = request(0, [5, 6], pattern="[ab]*", allowed_tokens=only_a)
    rows = serve(auto, [constrained])[0]
    check_against_reference(runners[0], tokenizer, constrained, rows)
    assert any(accepted) == drafts


def test_a_grammar_that_is_compiling_stalls_nobody(runners, tokenizer, monkeypatch):
    released = threading.Event()

    def compile_slowly(*arguments, **options):
        released.wait(60)
        return LLMatcher(*arguments, **options)

    def release_when_the_other_is_done(rows):
        if not released.is_set() and len(rows[1]) == NEW_TOKENS:
            assert not rows[0]
            released.set()

    monkeypatch.setattr(matching, "LLMatcher", compile_slowly)
    requests = [request(0, [5] * 32, pattern="yes|no"), request(1, [5] * 32)]
    served = serve(runners[4], requests, release_when_the_other_is_done)
    assert released.is_set()
    assert re.fullmatch("yes|no", tokenizer.decode_str(tokens_of(served[0])[:-1]))


def test_choices_share_one_grammar_which_ends_with_them(runners, tokenizer, monkeypatch):
    compiled = []

    class Watched(matching._Lexer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            compiled.append(weakref.ref(self))

    monkeypatch.setattr(matching, "_Lexer", Watched)
    requests = [request(index, [5, 6], 0.8, "[ab]{3,30}") for index in range(6)]
    requests[5] = dataclasses.replace(requests[5], tenant="another")
    served = serve(runners[4], requests)
    assert [lexer() for lexer in compiled] == [None, None]
    for each in requests:
        check_against_reference(runners[0], tokenizer, each, served[each.request_id])


@pytest.mark.parametrize("source", [b"not a grammar", b"\xff", b""])
def test_a_broken_grammar_fails_alone(runners, source):
    broken = request(0, [5, 6], grammar=np.frombuffer(source, np.uint8))
    served = serve(runners[4], [broken, request(1, [5, 6], presence_penalty=1)])
    assert "grammar" in served[0]
    assert len(served[1]) == NEW_TOKENS


def test_a_grammar_that_wants_none_of_the_allowed_tokens_fails(runners):
    served = serve(runners[4], [request(0, [5, 6], pattern="yes", allowed_tokens=ints([EOS]))])
    assert "allows no next token" in served[0]


def test_guidance_for_a_sequence_that_was_never_started(runners):
    batch = sampled(make_batch([[5]], [3], [[1]]), slots=[200])
    with pytest.raises(ProtocolError, match="has not seen"):
        runners[0].launch(dataclasses.replace(batch, guidance=Guidance(ints([0]))))


def test_selections_match_whole_rows(runners):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 1000, length, np.int32) for length in (35, 9, 30, 12)]
    shapes = [(3, 7, 2), (0, 0, 5), (29, 100, 0)]
    requests = [Submit(prompts[3], 2, None, request_id=3)]
    for index, (first, top_k, width) in enumerate(shapes):
        picks = rng.integers(0, 49152, (len(prompts[index]) - first, width), np.int32)
        requests.append(
            Submit(prompts[index], first, None, query=LogitQuery(top_k, picks), request_id=index)
        )
    served = serve(runners[0], requests)
    for each in requests:
        expected, query = logits_of(runners[0], each.prompt)[each.first_row :], each.query
        for index, (output, row) in enumerate(served[each.request_id]):
            logits, selected = expected[index], output.selected
            if query is None:
                assert np.array_equal(output.logits[row], logits)
                continue
            top_k, picks = query.top_k, query.picks[index]
            assert np.array_equal(selected.top_logits[row, :top_k], logits.topk(top_k).values)
            assert np.array_equal(logits[selected.top_tokens[row, :top_k]], logits.topk(top_k)[0])
            assert np.array_equal(selected.picked_logits[row, : len(picks)], logits[picks])
            assert selected.log_sum_exp[row] == pytest.approx(logits.logsumexp(0).item(), 1e-6)
        assert index == len(expected) - 1
