"""An answer depends only on its request, and in float32 it is transformers' answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import SMOL_135M
from tests.launch import Server, wait_for

STORY = (
    "The lighthouse keeper had not seen a ship for eleven days when the fog lifted and showed him"
    " a small boat, drifting with no sail and no oars. He pulled on his coat, ran down the two"
    " hundred steps to the water, and"
)
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "extra": {"ignore_eos": True, "top_k": 50}}
CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "big": {"type": "boolean"}},
    "required": ["name", "big"],
}
CITY_IN_JSON = {
    "messages": "Describe the capital of France in JSON.",
    "response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
    "seed": 5,
    "max_tokens": 32,
    "logprobs": True,
}
REQUESTS = [
    {"prompt": STORY},
    {"prompt": STORY + " there", "seed": 1, **SAMPLED},
    {"prompt": STORY, "echo": True},
    {"prompt": "def fibonacci(n):"},
    {"prompt": "My favourite food is", "seed": 2, "temperature": 1.3},
    {"prompt": "Weather: " + STORY, "seed": 3, **SAMPLED},
]


def ask(server, request):
    options = {"max_tokens": 40, "logprobs": 3, "extra": {"ignore_eos": True}} | request
    return server.complete(**options).choices[0].model_dump()


def ask_concurrently(server):
    strangers = [{"prompt": f"Stranger {n}: {STORY}", "temperature": 1} for n in range(4)]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda r: ask(server, r), strangers + REQUESTS))[len(strangers) :]


@pytest.fixture(scope="module")
def alone(server):
    return [ask(server, request) for request in REQUESTS]


def test_in_a_crowd_and_from_the_prefix_cache(server, alone):
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert ask_concurrently(server) == alone
    assert server.metric("vllm:prefix_cache_hits_total") > hits


def test_chunked_differently_over_msgpack_with_no_cache(tight_server, alone):
    hits = tight_server.metric("vllm:prefix_cache_hits_total")  # Of requests that found their own.
    assert [ask(tight_server, request) for request in REQUESTS[:3]] == alone[:3]
    assert tight_server.metric("vllm:prefix_cache_hits_total") == hits


def test_after_preemption(tight_server, alone):
    preemptions = tight_server.metric("vllm:num_preemptions_total")
    assert ask_concurrently(tight_server) == alone
    assert tight_server.metric("vllm:num_preemptions_total") > preemptions


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [[], ["--draft-model", SMOL_135M]], ids=["self-draft", "model"])
def test_with_drafts_in_every_step(drafter, tight_server):
    """Alone, and in a batch with preemption, against a server that never drafts."""
    flags = "--speculate 3 --max-model-len 128 --max-num-batched-tokens 24"
    flags += (
        f" --no-enable-prefix-caching --kv-cache-memory-bytes {7_500_000 * (1 + bool(drafter))}"
    )
    with Server(SMOL_135M, *flags.split(), *drafter) as server:
        expected = [ask(tight_server, request) for request in REQUESTS]
        assert [ask(server, request) for request in REQUESTS[:2]] == expected[:2]
        assert ask_concurrently(server) == expected
        # Short prompts are all admitted, and then outgrow the cache.
        growing = {"prompt": ["One", "Two", "Three", "Four"], "max_tokens": 110}
        batched, plain = (s.complete(**growing, **SAMPLED, seed=4) for s in (server, tight_server))
        assert batched.choices == plain.choices
        assert server.metric("vllm:num_preemptions_total") > 0
        for ending in ({"stop": ["."]}, {}):
            question = {"messages": "Name one planet.", "max_tokens": 60, **ending}
            reply, plain = server.chat(**question), tight_server.chat(**question)
            assert reply.choices == plain.choices
            assert reply.usage.total_tokens == plain.usage.total_tokens
            assert reply.choices[0].finish_reason == "stop"
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        rate = accepted / server.metric("vllm:spec_decode_num_draft_tokens_total")
        # The model itself, drawing with the same noise, is nearly always right.
        assert 0.95 < rate <= 1 if drafter else 0.3 < rate < 0.95
        for temperature in (0, 1.2):  # Drafts are accepted under a grammar too.
            city = CITY_IN_JSON | {"temperature": temperature}
            assert server.chat(**city).choices == tight_server.chat(**city).choices
        wait_for(lambda: server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted)
    assert tight_server.metric("vllm:spec_decode_num_drafts_total") == 0


def test_an_early_difference_prevents_reuse(server, tight_server, alone):
    request = {"prompt": STORY.replace("keeper", "cat"), "max_tokens": 2}
    assert ask(server, request) == ask(tight_server, request)


@pytest.fixture(scope="module")
def float32():
    """Our server, and transformers' model."""
    model = AutoModelForCausalLM.from_pretrained(ModelFiles(SMOL_135M).folder, dtype=torch.float32)
    with Server(SMOL_135M, "--dtype", "float32") as server:
        yield server, model


def test_float32_gives_the_text_and_numbers_of_transformers(float32, reference_tokenizer):
    server, model = float32
    [choice] = server.complete(STORY, max_tokens=16, echo=True, logprobs=0).choices
    logits = server.http.post("/v1/logits", json={"prompt": STORY}).json()["logits"]
    prompt = reference_tokenizer(STORY, return_tensors="pt")
    with torch.inference_mode():
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
        expected = model(tokens).logits[0]
    assert choice.text == reference_tokenizer.decode(tokens[0])
    logprobs = expected[:-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], logprobs, atol=1e-3)
    np.testing.assert_allclose(logits[0], expected[prompt.input_ids.shape[1] - 1], atol=1e-3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"use_beam_search": True, "n": 4}, {"num_beams": 4, "num_return_sequences": 4}),
        (
            {"use_beam_search": True, "n": 2, "best_of": 3, "length_penalty": 0},
            {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0},
        ),
    ],
    ids=["repetition", "beams", "short beams"],
)
def test_decoding_is_that_of_transformers(float32, reference_tokenizer, ours, theirs):
    """With a full stop as a second EOS token, beams end at different lengths."""
    server, model = float32
    prompt = reference_tokenizer("It rained, and it rained, and", return_tensors="pt")
    [length], stops = prompt.input_ids.shape[1:], [2, *reference_tokenizer.encode(".")]
    rows = model.generate(**prompt, max_new_tokens=9, eos_token_id=stops, pad_token_id=1, **theirs)
    extra = ours | {"stop_token_ids": stops, "return_token_ids": True}
    reply = server.complete(prompt.input_ids.tolist(), max_tokens=9, extra=extra)
    expected = [[token for token in row[length:] if token != 1] for row in rows.tolist()]
    assert [choice.token_ids for choice in reply.choices] == expected
    reasons = ["stop" if tokens[-1] in stops else "length" for tokens in expected]
    assert [choice.finish_reason for choice in reply.choices] == reasons
