"""Several choices, penalties, and the extensions that vLLM's clients send."""

import uuid

import numpy as np
import pytest

from tests.server.test_logits_endpoint import fetch

COUNTING = "one, two, three, four,"
IDS = {"return_token_ids": True}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_n_choices_differ_repeat_and_share_their_prompt(server):
    prompts = [list(range(2000, 2070)), [5, 6]]

    def ask(seed, **options):
        extra = IDS | {"ignore_eos": True, "cache_salt": uuid.uuid4().hex}
        return server.complete(
            prompts, temperature=1.5, max_tokens=4, seed=seed, extra=extra, **options
        )

    hits = server.metric("vllm:prefix_cache_hits_total")
    reply = ask(1, n=3)
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert [c.prompt_token_ids for c in reply.choices] == [p for p in prompts for _ in range(3)]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (72, 24)
    assert usage.prompt_tokens_details.cached_tokens == 0
    texts = [choice.text for choice in reply.choices]
    assert [choice.text for choice in ask(1).choices] == texts[::3]
    assert len({*texts, *(choice.text for choice in ask(2, n=3).choices)}) == 12
    parts = [chunk.choices[0] for chunk in ask(1, n=3, stream=True)]
    for choice in reply.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
    assert server.metric("vllm:prefix_cache_hits_total") - hits >= 2 * 64


def test_each_streamed_chat_choice_has_a_role_and_usage_can_be_continuous(server):
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *chunks, last = server.chat(QUESTION, n=2, max_tokens=3, stream=True, extra=IDS | options)
    assert len(chunks[0].prompt_token_ids) == last.usage.prompt_tokens
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in [*chunks[1:], last])
    for index in range(2):
        own = [chunk for chunk in chunks if chunk.choices[0].index == index]
        assert own[0].choices[0].delta.role == "assistant"
        counts = np.cumsum([len(chunk.choices[0].token_ids) for chunk in own]).tolist()
        assert [chunk.usage.completion_tokens for chunk in own] == counts
    assert last.usage.completion_tokens == 6


def test_cached_tokens_are_reported_and_a_salt_divides_the_cache(server):
    def cached(salt):
        reply = server.complete(list(range(3000, 3040)), max_tokens=1, extra={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 39, 0]


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition", "bias"),
    [(2, 0, 1, {}), (0, 1.5, 1, {}), (-0.5, 2, 1, {}), (0.5, 0.5, 1.3, {28: -100, 30: 3})],
)
def test_penalties_follow_their_definitions(server, presence, frequency, repetition, bias):
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    extra = IDS | {"repetition_penalty": repetition, "ignore_eos": True}
    text = "It rained, and it rained, and"
    [choice] = server.complete(text, max_tokens=14, logprobs=0, extra=extra, **options).choices
    prompt, tokens = choice.prompt_token_ids, choice.token_ids
    rows = fetch(server, prompt + tokens[:-1], all_positions=True)[len(prompt) - 1 :]
    assert rows.argmax(1).tolist() != tokens
    raw = rows[range(14), tokens] - np.logaddexp.reduce(rows.astype(float), axis=1)
    np.testing.assert_allclose(choice.logprobs.token_logprobs, raw, atol=1e-4)
    for step, row in enumerate(rows):
        row[list(bias)] += list(bias.values())
        seen = list({*prompt, *tokens[:step]})
        row[seen] = np.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
        counts = np.bincount(tokens[:step], minlength=len(row))
        assert np.argmax(row - frequency * counts - presence * (counts > 0)) == tokens[step]


def test_min_tokens_outlasts_eos_and_stop_strings(server):
    natural = server.chat(QUESTION).usage.completion_tokens
    forced = server.chat(QUESTION, max_tokens=natural + 2, extra=IDS | {"min_tokens": natural + 2})
    assert 2 not in forced.choices[0].token_ids
    assert len(forced.choices[0].token_ids) == natural + 2
    just_enough = server.chat(QUESTION, extra={"min_tokens": natural - 1})
    assert just_enough.usage.completion_tokens == natural
    [choice] = server.complete(COUNTING, stop=",", extra={"min_tokens": 2}).choices
    assert (choice.text, choice.finish_reason) == (" five, six", "stop")
    assert server.complete(COUNTING, extra={"min_tokens": 17}).usage.completion_tokens == 17


def test_stops_can_be_tokens_and_can_be_kept(server, reference_tokenizer):
    def text(**extra):
        [choice] = server.complete(COUNTING, extra=extra).choices
        assert choice.finish_reason == "stop"
        return choice.text

    six = reference_tokenizer.encode(" six")
    assert text(stop_token_ids=six) == text(stop_token_ids=six, ignore_eos=True) == " five,"
    assert text(stop_token_ids=six, include_stop_str_in_output=True) == " five, six"
    assert text(stop="e, s", include_stop_str_in_output=True) == " five, s"


def test_control_tokens_can_be_shown(server):
    forced = {"max_tokens": 2, "logit_bias": {1: 100}}
    assert server.complete("Hi", **forced).choices[0].text == ""
    shown = server.complete("Hi", **forced, extra={"skip_special_tokens": False})
    assert shown.choices[0].text == "<|im_start|>" * 2


@pytest.mark.parametrize("name", ["max_completion_tokens", "n_predict"])
def test_other_names_for_max_tokens(server, name):
    assert server.complete(COUNTING, extra={name: 2}).usage.completion_tokens == 2


def test_beams_stream_with_their_logprobs_for_each_prompt(server):
    beams = IDS | {"use_beam_search": True, "min_tokens": 3, "stop_token_ids": [28]}
    options = {"n": 2, "max_tokens": 4, "logprobs": 1, "extra": beams}
    reply = server.complete([COUNTING, "Hello"], **options)
    streamed = server.complete([COUNTING, "Hello"], stream=True, **options)
    assert [chunk.choices[0] for chunk in streamed] == reply.choices
    assert reply.usage.completion_tokens == 16
    for choice in reply.choices:
        assert 28 not in choice.token_ids[:3]
        tokens = choice.prompt_token_ids + choice.token_ids
        [scored] = server.complete(tokens, echo=True, logprobs=1, max_tokens=0).choices
        assert choice.logprobs.top_logprobs == scored.logprobs.top_logprobs[-4:]


@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": False}, {"continue_final_message": True}], ids=str
)
def test_the_last_turn_can_be_left_open_or_closed(server, reference_tokenizer, options):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    expected = reference_tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert server.chat(messages, max_tokens=0, extra=IDS | options).prompt_token_ids == expected
    reply = server.http.post("/tokenize", json={"messages": messages} | options).json()
    assert reply["tokens"] == expected


def test_tokenize_and_detokenize(server, reference_tokenizer):
    def post(path, **body):
        return server.http.post(path, json=body)

    text = "<|im_start|>naïve 😀" + " word" * 9000
    tokens = reference_tokenizer.encode(text)
    assert post("/tokenize", prompt=text, return_token_strs=True).json() == {
        "count": len(tokens),
        "max_model_len": 8192,
        "tokens": tokens,
        "token_strs": reference_tokenizer.convert_ids_to_tokens(tokens),
    }
    assert post("/detokenize", tokens=tokens).json() == {"prompt": text}
    assert post("/tokenize", prompt="").json()["tokens"] == []
    assert post("/detokenize", tokens=[]).json() == {"prompt": ""}
    assert post("/detokenize", tokens=[-1]).json()["error"]["param"] == "tokens"
    assert post("/tokenize", prompt="a", messages=QUESTION).json()["error"]["param"] == "prompt"
    assert post("/tokenize", prompt="a", model="other").status_code == 404
