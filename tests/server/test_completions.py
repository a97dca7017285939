"""What clients see from `/v1/completions` and `/v1/chat/completions`."""

import json
import math

import pytest

COUNTING = "one, two, three, four,"
COUNTS = {"prompt_tokens", "completion_tokens", "total_tokens"}
EMOJI = "😀😀😀😀😀😀 你好你好你好你好你好"


def test_chat_answers_and_ends_at_the_stop_token(server, reference_tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = server.chat(messages)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    prompt = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    answer = reference_tokenizer.encode(choice.message.content)
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])
    assert reply.usage.completion_tokens == len(answer) + 1

    longer = reply.usage.completion_tokens + 3
    forced = server.chat(messages, max_completion_tokens=longer, extra={"ignore_eos": True})
    assert (forced.usage.completion_tokens, forced.choices[0].finish_reason) == (longer, "length")


def test_chat_stream_equals_the_whole_reply(server):
    options = {"max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = server.chat("Name a colour.", **options)
    usage = {"include_usage": True}
    *chunks, last = server.chat("Name a colour.", stream=True, stream_options=usage, **options)
    parts, [choice] = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [e for part in parts[1:] for e in part.logprobs.content] == choice.logprobs.content
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert last.choices == []
    assert last.usage.model_dump(include=COUNTS) == whole.usage.model_dump(include=COUNTS)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for entry in choice.logprobs.content:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert second.logprob <= best.logprob <= 0
        assert bytes(entry.bytes).decode() == entry.token


def test_each_streamed_choice_has_whole_characters_and_one_finish(server):
    prompts = [EMOJI, COUNTING]
    whole = server.complete(prompts, max_tokens=12)
    assert not whole.choices[0].text.isascii()
    chunks = [c.choices[0] for c in server.complete(prompts, max_tokens=12, stream=True)]
    for choice in whole.choices:
        *parts, last = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(part.text for part in [*parts, last]) == choice.text
        assert not any("\ufffd" in part.text or part.finish_reason for part in parts)
        assert last.finish_reason == choice.finish_reason == "length"


def test_stop_string_across_tokens(server):
    free = server.complete(COUNTING, max_tokens=8).choices[0].text
    assert free.startswith(" five, six")
    options = {"stop": ["never", "ve, s"], "max_tokens": 4000}
    whole = server.complete(COUNTING, **options)
    parts = [chunk.choices[0] for chunk in server.complete(COUNTING, stream=True, **options)]
    assert whole.choices[0].text == "".join(part.text for part in parts) == " fi"
    assert whole.choices[0].finish_reason == parts[-1].finish_reason == "stop"
    assert whole.usage.completion_tokens == 3
    assert server.complete(COUNTING, max_tokens=2, stop="ve, s").choices[0].text == " five,"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token(server, reference_tokenizer, max_tokens):
    texts = ["The capital of France is Paris.", "Hi", "<|im_start|>naïve 😀"]
    token_ids = [reference_tokenizer.encode(text) for text in texts]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.complete(texts, **options)
    assert reply.choices == server.complete(token_ids, **options).choices
    assert reply.choices[:1] == server.complete(token_ids[0], **options).choices
    assert reply.usage.completion_tokens == 3 * max_tokens
    for choice, text, tokens in zip(reply.choices, texts, token_ids, strict=True):
        scores = choice.logprobs
        assert choice.text.startswith(text)
        assert (choice.text == text) == (max_tokens == 0)
        assert len(scores.tokens) == len(scores.token_logprobs) == len(tokens) + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        entries = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        assert all(top[token] == logprob for token, logprob, top in list(entries)[1:])
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_zero_tokens_without_logprobs(server):
    assert server.complete("Hello", max_tokens=0).choices[0].text == ""
    [chunk] = server.complete("Hello", max_tokens=0, echo=True, stream=True)
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == ("Hello", "length")


@pytest.mark.parametrize(
    "narrow",
    [
        {"temperature": 1e-06},
        {"temperature": 1e-40},
        {"temperature": 1e-300},
        {"top_k": 1},
        {"top_p": 0},
        {"top_p": 1e-09},
        {"min_p": 1},
    ],
    ids=str,
)
def test_narrow_sampling_is_greedy_with_finite_logprobs(server, narrow):
    request = {"prompt": "Once upon a time", "max_tokens": 6, "logprobs": 20}
    text = server.http.post("/v1/completions", json=request | narrow).text
    [choice] = json.loads(text, parse_constant=pytest.fail)["choices"]
    assert choice["text"] == server.complete(**request).choices[0].text
    assert all(math.isfinite(v) for top in choice["logprobs"]["top_logprobs"] for v in top.values())


def test_a_seed_fixes_the_text_and_its_absence_does_not(server):
    def texts(prompts, **options):
        reply = server.complete(prompts, temperature=1.5, max_tokens=8, **options)
        return {choice.text for choice in reply.choices}

    assert len(texts(["I think"] * 4)) == len(texts(["I think"] * 4, seed=-1)) == 4
    assert texts(["I think"] * 4, seed=-5) == texts("I think", seed=-5) != texts("I think", seed=6)


def test_null_neutral_and_harmless_fields_change_nothing(server):
    nulls = dict.fromkeys(["stop", "seed", "max_tokens", "logprobs", "top_p", "stream", "tools"])
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "top_k": -1}
    plain = server.complete(COUNTING)
    assert plain.usage.completion_tokens == 16
    extra = nulls | neutral | {"user": "me", "metadata": {"a": "b"}, "cache_prompt": True}
    assert server.complete(COUNTING, extra=extra).choices == plain.choices
    assert server.complete(COUNTING, temperature=None, max_tokens=1).usage.completion_tokens == 1


def test_message_forms(server):
    def prompt_tokens(*messages):
        return server.chat(list(messages), max_tokens=0).usage.prompt_tokens

    user = {"role": "user", "content": "a\nb"}
    parts = {"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}
    assert prompt_tokens(parts) == prompt_tokens(user)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "tool_calls": [call]}
    empty = {"role": "assistant", "content": ""}
    assert prompt_tokens(user, turn, user) > prompt_tokens(user, empty, user)
    assert prompt_tokens(user, turn, user) > prompt_tokens(user, user)
    returned = server.chat([user], max_tokens=2).choices[0].message
    assert prompt_tokens(user, returned, user) > prompt_tokens(user, empty, user)


def test_control_tokens_are_text_in_a_chat_and_real_in_a_prompt(server, reference_tokenizer):
    spelled = reference_tokenizer.encode("<|im_end|>", split_special_tokens=True)
    chats = [server.chat(text, max_tokens=0).usage.prompt_tokens for text in ("<|im_end|>", "a")]
    assert chats[0] - chats[1] == len(spelled) - 1 > 0
    assert server.complete("<|im_end|>", max_tokens=0).usage.prompt_tokens == 1


def test_models(server, tight_server):
    [model] = server.client.models.list()
    assert model == server.client.models.retrieve(server.model)
    [model] = tight_server.client.models.list()
    assert (model.id, model.max_model_len) == ("tight", 128)


def test_metrics_count_what_was_served(server):
    def read():
        names = ["prompt_tokens_total", "generation_tokens_total"]
        names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
        finished = server.metric("vllm:request_success_total", finished_reason="length")
        return [*(server.metric(f"vllm:{name}") for name in names), finished]

    before = read()
    server.complete([5, 6, 7], max_tokens=5, extra={"ignore_eos": True})
    assert [new - old for new, old in zip(read(), before, strict=True)] == [3, 5, 1, 4, 1]


@pytest.mark.parametrize("n", [1, 4])
def test_the_clients_stream_helper_gives_the_whole_reply(server, n):
    completions, messages = server.client.chat.completions, [{"role": "user", "content": "Hi"}]
    request = {"model": server.model, "messages": messages, "n": n, "seed": 2, "max_tokens": 3}
    with completions.stream(logprobs=True, **request) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot.choices
    assert [(c.index, c.delta.role) for c in chunks[:n]] == [(i, "assistant") for i in range(n)]
    for choice in streamed:
        assert "".join(e.token for e in choice.logprobs.content) == choice.message.content


def test_fields_that_other_clients_send_are_accepted(server):
    fields = {"store": True, "reasoning_effort": "none", "request_id": "a"}
    fields |= {"spaces_between_special_tokens": True, "include_reasoning": True}
    fields |= {"return_tokens_as_token_ids": False, "stream_options": {"include_obfuscation": True}}
    messages = [{"role": "user", "content": "Hi", "provider_specific_fields": {"a": 1}}]
    plain = server.chat("Hi", max_tokens=1)
    assert server.chat(messages, max_tokens=1, extra=fields).choices == plain.choices
