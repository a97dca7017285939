"""SmolLM2-135M on one rank, on two tensor ranks and on two replicas, with real processes."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from bench.accuracy import Reference
from onward_protocol.control import Quantization
from tests.checkpoints import SMOL_135M
from tests.gguf_files import convert, quantized, smol_vocabulary, write
from tests.launch import Server, wait_for
from tests.server.test_recovery import RESTARTS, contents
from tests.server.test_same_answers import STORY

SAMPLED = {"temperature": 0.9, "seed": 5, "logprobs": 1, "extra": {"ignore_eos": True}}
LONG = SAMPLED | {"max_tokens": 120}


@pytest.fixture(scope="module")
def reference():
    return Reference(SMOL_135M)


@pytest.fixture(scope="module")
def allowance(reference):
    """The accuracy rule: a quarter of the KL divergence of transformers' own bfloat16 run."""
    assert reference.positions >= 1000
    return reference.of_bfloat16().kl / 4


def serve(*flags):
    with Server(SMOL_135M, *flags) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture(scope="class")
def ranks():
    yield from serve("--tensor-parallel-size", 2, "--speculate", 3)


@pytest.fixture(scope="class")
def replicas():
    yield from serve("--data-parallel-size", 2)


def workers_of(server):
    return [server.children()[f"onward-worker-{index}"] for index in range(2)]


def logits_of(server, prompts):
    def fetch(prompt):
        request = {"prompt": prompt, "all_positions": True, "encoding_format": "safetensors"}
        reply = server.http.post("/v1/logits", json=request).raise_for_status()
        return safetensors.torch.load(reply.content)["logits"]

    return torch.cat(list(map(fetch, prompts)))


@pytest.mark.slow
def test_quantized_weights_are_as_accurate_as_ggmls(reference):
    for ours, theirs in ((Quantization.INT8, "Q8_0"), (Quantization.INT4, "Q4_0")):
        assert reference.of_onward(quantization=ours).kl <= reference.of_ggml(theirs).kl


@pytest.mark.slow
def test_a_gguf_file_meets_the_accuracy_rule(tmp_path):
    AutoModelForCausalLM.from_pretrained(SMOL_135M, dtype=torch.float32).save_pretrained(tmp_path)
    metadata, tensors = convert(tmp_path, "llama", {"rope.freq_base": 1e5}, smol_vocabulary())
    path = write(tmp_path / "m.gguf", "llama", metadata, quantized(tensors, "Q4_0"))
    reference = Reference(SMOL_135M, path)
    assert reference.of_onward(path).kl <= 2 * reference.of_8_bit_activations().kl


@pytest.mark.slow
class TestTensorRanks:
    def test_one_rank_and_two_meet_the_accuracy_rule(self, server, ranks, reference, allowance):
        one, two = (logits_of(s, reference._prompts).log_softmax(1) for s in (server, ranks))
        apart = (one.exp() * (one - two)).sum(1).mean()
        assert max(reference._score(one).kl, reference._score(two).kl, apart) <= allowance

    def test_answers_do_not_change_with_load_or_drafts(self, ranks):
        def ask(prompt, salt):
            options = {"max_tokens": 16, "logprobs": 1, "extra": {"cache_salt": salt}}
            return contents([ranks.complete(prompt, frequency_penalty=0.01, **options)])

        prompts = [STORY, "a b c d " * 8, "def fibonacci(n):"]
        alone = [ask(prompt, "alone") for prompt in prompts]
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(ask, prompts * 2, "aaabbb")) == alone * 2
        drafted = ranks.complete(prompts[1], max_tokens=16, logprobs=1).choices[0]
        scored = ranks.complete(prompts[1] + drafted.text, max_tokens=0, echo=True, logprobs=1)
        assert scored.choices[0].logprobs.token_logprobs[-16:] == drafted.logprobs.token_logprobs
        wait_for(lambda: ranks.metric("vllm:spec_decode_num_accepted_tokens_total"))

    def test_a_grammar(self, ranks):
        extra = {"structured_outputs": {"regex": r'\{"code": "\d{3}-[a-f]{2}"\}'}}
        [choice] = ranks.complete("A code:", temperature=1, max_tokens=30, extra=extra).choices
        assert re.fullmatch(r"\d{3}-[a-f]{2}", json.loads(choice.text)["code"])

    def test_ranks_share_one_ring_and_open_no_port(self, ranks):
        def rings(process):
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            return {line.split()[4] for line in maps if "onward-ring" in line}

        first, second = map(rings, workers_of(ranks))
        assert len(first) == 1
        assert first == second
        front = psutil.Process(ranks.process.pid)
        sockets = [s for p in (front, *front.children()) for s in p.net_connections("inet")]
        [(host, port)] = [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN]
        assert f"http://{host}:{port}" == ranks.url

    def test_a_stream_outlives_a_frozen_rank_and_a_dead_one(self, ranks):
        """The other rank is left waiting in a collective."""
        expected = contents([ranks.complete("Hello", **LONG)])
        stream = ranks.complete("Hello", stream=True, **LONG)
        for index, number in enumerate((signal.SIGSTOP, signal.SIGKILL)):
            generated = ranks.metric("vllm:generation_tokens_total")
            wait_for(lambda n=generated: ranks.metric("vllm:generation_tokens_total") > n)
            workers = workers_of(ranks)
            workers[index].send_signal(number)
            wait_for(lambda n=index: ranks.metric(RESTARTS) > n)
            wait_for(lambda old=workers: not any(worker.is_running() for worker in old))
        assert contents(stream) == expected


@pytest.mark.slow
class TestReplicas:
    def test_each_has_cores_of_its_own(self, replicas):
        first, second = (set(worker.cpu_affinity()) for worker in workers_of(replicas))
        assert first | second == os.sched_getaffinity(0)
        assert first.isdisjoint(second) or psutil.cpu_count(logical=False) == 1

    def test_each_gives_the_bits_of_one_rank(self, server, replicas, reference):
        """Idle replicas take turns at prompts that neither has cached."""
        prompt = reference._prompts[0][:60]
        expected, workers = logits_of(server, [prompt]), workers_of(replicas)
        before = [worker.cpu_times() for worker in workers]
        assert torch.equal(logits_of(replicas, [prompt] * 2), expected.repeat(2, 1))
        assert all(w.cpu_times() != times for w, times in zip(workers, before, strict=True))

    def test_a_conversation_returns_to_its_cache(self, replicas):
        for turn in range(3):
            usage = replicas.complete(STORY * (2 + turn), max_tokens=1).usage
            assert (usage.prompt_tokens_details.cached_tokens > 64) == (turn > 0)

    def test_streams_move_to_the_other_replica(self, server, replicas):
        def states(name):
            return [replicas.metric(f"onward:replica_{name}", replica=index) for index in "01"]

        prompts = ["Hello", "Once"]
        expected = [contents([server.complete(prompt, **LONG)]) for prompt in prompts]
        streams = [replicas.complete(prompt, stream=True, **LONG) for prompt in prompts]
        firsts = list(map(next, streams))
        assert states("sequences") == [1, 1]
        victim, survivor = workers_of(replicas)
        victim.kill()
        wait_for(lambda: replicas.metric(RESTARTS))
        assert states("sequences")[0] == 0  # The survivor's own stream may have ended by now.
        assert states("up") == [0, 1]
        assert replicas.http.get("/health").is_success
        assert [contents([f, *s]) for f, s in zip(firsts, streams, strict=True)] == expected
        assert survivor.is_running()
        wait_for(lambda: states("up") == [1, 1])
