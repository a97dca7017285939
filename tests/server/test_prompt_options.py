"""Fields that cut, score or bound a prompt and its answer, against transformers."""

import asyncio
import itertools
import json

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from onward import LLM, OnwardError, RequestError
from onward.offline.batch import run_batch
from onward.options import ModelOptions
from onward.structured.grammar.compiler import GrammarCompiler
from tests.checkpoints import save_tiny_llama
from tests.launch import Server

CONTEXT = 64
TEXT = "Zebras quietly juggle 17 lanterns in Köln."
LONG = " ".join(map(str, range(200)))
FORCED = {"ignore_eos": True}
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("short"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def short(folder):
    with Server(folder, "--dtype", "float32", "--max-num-batched-tokens", 8) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **OPTIONS) as running:
        yield running


@pytest.fixture(scope="module")
def logprobs_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().log_softmax(1)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_limit_beyond_the_context_is_shortened_for_each_prompt(short, name):
    extra = FORCED | {name: 32_000, "return_token_ids": True}
    choices = short.complete([[5] * 10, [5] * 63], extra=extra).choices
    assert [(len(c.token_ids), c.finish_reason) for c in choices] == [(54, "length"), (1, "length")]
    extra = FORCED | {name: 1e30}
    *_, last, end = short.chat(
        "Hi", stream=True, stream_options={"include_usage": True}, extra=extra
    )
    assert (last.choices[0].finish_reason, end.usage.total_tokens) == ("length", CONTEXT)


def test_a_beam_search_is_shortened_too(short):
    reply = short.complete([5] * 60, max_tokens=999, n=2, extra=FORCED | {"use_beam_search": True})
    assert reply.usage.completion_tokens == 8


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [[5], [5] * CONTEXT]}, "prompt"),
        ({"prompt": [5] * 60, "min_tokens": 5, "max_tokens": 999}, "min_tokens"),
        *[({"truncate_prompt_tokens": n}, "truncate_prompt_tokens") for n in (-2, 0, CONTEXT + 1)],
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, "truncation_side"),
        *[({"allowed_token_ids": ids}, "allowed_token_ids") for ids in ([], [-1], [2**70])],
        ({"allowed_token_ids": [5], "use_beam_search": True}, "allowed_token_ids"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 0, "use_beam_search": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 20, "prompt": [[5] * 60] * 8, "n": 128}, "prompt_logprobs"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_refusals(short, fields, param):
    response = short.http.post("/v1/completions", json={"prompt": "Hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(("asked", "max_tokens", "kept"), [(7, 3, 7), (-1, 3, 63), (-1, 0, 64)])
def test_truncation_keeps_the_last_tokens(short, reference_tokenizer, asked, max_tokens, kept):
    tokens, messages = reference_tokenizer.encode(LONG), [{"role": "user", "content": LONG}]
    options = {"max_tokens": max_tokens, "extra": {"return_token_ids": True}}
    expected = short.complete([tokens[-kept:]] * 3 + ["Hi"], echo=True, **options)
    options["extra"]["truncate_prompt_tokens"] = asked
    cut = short.complete([LONG, "a " * 1_000_000 + LONG, tokens, "Hi"], echo=True, **options)
    assert cut.choices == expected.choices
    rendered = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert short.chat(messages, **options).prompt_token_ids == rendered["input_ids"][-kept:]


def test_only_allowed_tokens_are_generated(short, logprobs_of):
    allowed, tokens = [900, 17, 40_000, 17, 3000], [5, 6]
    extra = {"allowed_token_ids": allowed, "return_token_ids": True}
    [choice] = short.complete(tokens, max_tokens=6, extra=extra).choices
    for _ in range(6):
        tokens.append(allowed[logprobs_of(tokens)[-1, allowed].argmax()])
    assert choice.token_ids == tokens[2:]
    choices = short.chat("Hi", temperature=2, seed=1, n=4, max_tokens=20, extra=extra).choices
    assert {token for choice in choices for token in choice.token_ids} == set(allowed)


def check_prompt_logprobs(entries, tokens, alternatives, logprobs_of, tokenizer):
    assert (len(entries), entries[0]) == (len(tokens), None)
    for entry, token, row in zip(entries[1:], tokens[1:], logprobs_of(tokens), strict=False):
        wanted = dict.fromkeys([token, *row.topk(alternatives).indices.tolist()])
        assert list(map(int, entry)) == list(wanted)
        for other, found in zip(wanted, entry.values(), strict=True):
            assert found["logprob"] == pytest.approx(row[other].item(), abs=1e-4)
            assert (
                (row > row[other] + 1e-4).sum() < found["rank"] <= (row > row[other] - 1e-4).sum()
            )
            assert found["decoded_token"] == tokenizer.decode([other])


@pytest.mark.parametrize("alternatives", [0, 3])
def test_prompt_logprobs_equal_transformers(short, logprobs_of, reference_tokenizer, alternatives):
    extra = {"prompt_logprobs": alternatives, "return_token_ids": True}
    chat = short.chat(TEXT, max_tokens=2, n=2, extra=extra)
    choices = short.complete([TEXT, [5], TEXT], max_tokens=0, extra=extra).choices
    for scored in (chat, *choices):
        entries, tokens = scored.prompt_logprobs, scored.prompt_token_ids
        check_prompt_logprobs(entries, tokens, alternatives, logprobs_of, reference_tokenizer)
    assert [choice.logprobs for choice in (*chat.choices, *choices)] == [None] * 5


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}, {"logprobs": 5, "echo": True}])
def test_prompt_logprobs_change_nothing_else(short, options):
    plain, scored = (
        short.complete(TEXT, max_tokens=4, extra=extra, **options).choices[0].to_dict()
        for extra in ({}, {"prompt_logprobs": 3})
    )
    assert {len(entry) for entry in scored.pop("prompt_logprobs")[1:]} <= {3, 4}
    assert scored == plain


def test_reasoning_effort_changes_nothing_for_a_model_that_cannot_think(short):
    expected = short.chat("Hi", max_tokens=4).choices
    for effort in ("none", "high"):
        assert short.chat("Hi", max_tokens=4, reasoning_effort=effort).choices == expected


def test_reasoning_effort_sets_the_template_s_switch(folder, reference_tokenizer):
    template = "{{ messages[0].content }}<think>{{ '</think>' if enable_thinking is false }}"
    with LLM(folder, chat_template=template) as llm:
        for effort, ending in [(None, "<think>"), ("low", "<think>"), ("none", "<think></think>")]:
            [result] = llm.chat("Hi", max_tokens=2, reasoning_effort=effort, seed=1)
            assert reference_tokenizer.decode(result.prompt_token_ids) == f"Hi{ending}"
            assert bool(result.text) == (effort == "none")


def test_a_template_that_always_thinks_cannot_be_told_not_to(folder):
    template = "{{ messages[0].content }}<think>"
    with LLM(folder, chat_template=template) as llm:
        assert llm.chat("Hi", max_tokens=2, reasoning_effort="low")[0].outputs[0].reasoning
        with pytest.raises(RequestError, match="makes this model think"):
            llm.chat("Hi", reasoning_effort="none")


def test_an_unknown_field_is_logged_once(short):
    for _ in range(2):
        short.chat("Hi", max_tokens=1, extra={"chat_id": "secret"})
    short.chat([{"role": "user", "content": "Hi", "weight": 1}], max_tokens=1)
    short.wait_for_output('ignoring the unknown field "weight"')
    assert (short.output().count("chat_id"), short.output().count("secret")) == (1, 0)


def test_allowed_tools_bind_a_required_call(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("get_time", "get_news")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    [call] = server.chat("Call get_time.", **options).choices[0].message.tool_calls
    assert call.function.name == "get_news"
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        server.chat("Hi", **options | {"tools": tools[:1]})


@pytest.mark.parametrize("quick_answers", range(3))
def test_the_timeout_covers_every_wait_for_a_grammar(llm, monkeypatch, quick_answers):
    """The waits are for the form's grammar, its sets, and the grammar for calls."""
    asked = itertools.count()

    async def check(*_):
        if next(asked) == quick_answers:
            await asyncio.sleep(30)
            pytest.fail("the wait outlasted the timeout")
        return b"{}"

    monkeypatch.setattr(GrammarCompiler, "_check", check)
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    schema["maxItems"] = 5 + quick_answers  # So that no verdict is remembered.
    tools = [{"type": "function", "function": {"name": "get_time"}}]
    with pytest.raises(OnwardError, match="timeout"):
        llm.chat("Hi", guided_json=schema, tools=tools, timeout=0.5, truncate_prompt_tokens=9)


def test_the_python_api_and_batch_files_take_the_same_fields(short, llm, folder, tmp_path):
    fields = {"truncate_prompt_tokens": 60.0, "prompt_logprobs": 1, "allowed_token_ids": [7.0, 8]}
    fields |= {"max_tokens": 32_000, "temperature": 0, "return_token_ids": True}
    fields |= {"spaces_between_special_tokens": False}
    body = fields | {"prompt": LONG, "keep_alive": 1}
    [expected] = short.http.post("/v1/completions", json=body).json()["choices"]
    line = {"custom_id": "a", "url": "/v1/completions", "body": body, "note": "b"}
    (tmp_path / "in").write_text(json.dumps(line))
    run_batch(ModelOptions(folder, **OPTIONS), tmp_path / "in", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"] == [expected]
    [result] = llm.generate(np.array(expected["prompt_token_ids"], float), **fields)
    rows = np.random.default_rng(0).normal(size=(CONTEXT + 1, 64))
    cut = llm.generate({"prompt_embeds": rows}, truncate_prompt_tokens=9, seed=1)
    assert cut[0].text == llm.generate({"prompt_embeds": rows[-9:]}, seed=1)[0].text
    assert llm.chat([{"role": "user", "content": "Hi", "id": "a"}], max_tokens=1)
    with pytest.raises(RequestError, match="in a stream"):
        llm.stream("Hi", prompt_logprobs=1)
    assert result.outputs[0].token_ids == expected["token_ids"]
    last = result.prompt_token_ids[-1]
    assert (
        result.prompt_logprobs[-1][last].rank == expected["prompt_logprobs"][-1][str(last)]["rank"]
    )
