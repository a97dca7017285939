"""The Python API gives the server's answers, and is a good guest in its host program."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from onward import LLM, ContextError, OnwardError, RequestError, SamplingParams
from onward.endpoints.completions import MAX_PROMPTS
from tests.checkpoints import SMOL_135M
from tests.launch import wait_for

QUESTION = [{"role": "user", "content": "Name three colours, with emoji."}]
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL_135M, speculate=2) as running:
        yield running


def is_idle(llm):
    return not llm._model.engine.is_busy(0)


def test_answers_are_the_servers(llm, server):
    fields = {"n": 2, "seed": 3, "temperature": 1, "max_tokens": 8, "presence_penalty": 1}
    [result] = llm.generate("Once upon a", SamplingParams(**fields), logprobs=1)
    expected = server.complete("Once upon a", logprobs=1, **fields)
    assert len(result.prompt_token_ids) == expected.usage.prompt_tokens
    for output, choice in zip(result.outputs, expected.choices, strict=True):
        assert (output.text, output.finish_reason) == (choice.text, choice.finish_reason)
        assert [score.logprob for score in output.logprobs] == choice.logprobs.token_logprobs
    [result] = llm.chat(QUESTION, **fields)
    expected = [choice.message.content for choice in server.chat(QUESTION, **fields).choices]
    assert [output.text for output in result.outputs] == expected


@pytest.mark.parametrize(
    ("whole", "parts", "prompt"),
    [("generate", "stream", "你好"), ("chat", "stream_chat", QUESTION)],
)
def test_a_stream_adds_up_to_the_whole(llm, whole, parts, prompt):
    fields = {"n": 2, "seed": 1, "max_tokens": 10}
    streamed = list(getattr(llm, parts)(prompt, **fields))
    for output in getattr(llm, whole)(prompt, **fields)[0].outputs:
        own = [part for part in streamed if part.index == output.index]
        assert "".join(part.text for part in own) == output.text
        assert [token for part in own for token in part.token_ids] == output.token_ids
        assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [output.finish_reason]


def test_logits_are_the_servers(llm, server):
    prompts = ["The capital of France is", [5, 6, 7]]
    wholes = llm.logits(prompts, start=1)
    selections = llm.logits(prompts, start=1, top_k=2, picks=np.array([[9]]))
    for prompt, whole, selected in zip(prompts, wholes, selections, strict=True):
        expected = server.http.post("/v1/logits", json={"prompt": prompt, "start": 1}).json()
        assert (whole.prompt_token_ids, whole.start) == (expected["token_ids"], 1)
        assert whole.logits.tolist() == expected["logits"]
        assert np.array_equal(selected.top_token_ids[:, 0], whole.logits.argmax(1))
        assert np.array_equal(selected.picked_logits, whole.logits[:, [9]])
        assert selected.logits is whole.top_logits is None


def test_a_tool_call_can_go_back_into_the_history(llm):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "light", "parameters": schema}}]
    [result] = llm.chat(
        QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    [call] = result.outputs[0].tool_calls
    assert (result.prompt, result.outputs[0].finish_reason) == (None, "tool_calls")
    assert json.loads(call["function"]["arguments"]).keys() == {"on"}
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    [later] = llm.chat(history, tools=tools, max_tokens=0)
    assert len(later.prompt_token_ids) > len(result.prompt_token_ids)


def test_many_prompts_keep_their_order(llm):
    prompts = [[token] for token in range(MAX_PROMPTS + 1)]
    params = [{"max_tokens": 2 * (index % 100 == 0)} for index in range(len(prompts))]
    results = llm.generate(iter(prompts), params, ignore_eos=True)
    assert [result.prompt_token_ids for result in results] == prompts
    assert [len(r.outputs[0].token_ids) for r in results] == [p["max_tokens"] for p in params]
    assert llm.generate([]) == []


def test_python_values_stand_for_json(llm):
    fields = {"stop": ("x", "y"), "logit_bias": {77: 100}, "max_tokens": np.int64(2)}
    [result] = llm.generate(np.array([5, 6]), **fields)
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == ([5, 6], [77, 77])
    first, second = llm.chat([QUESTION[0]["content"], QUESTION], max_tokens=0)
    assert first.prompt_token_ids == second.prompt_token_ids


def test_threads_and_a_running_loop(llm):
    def ask(seed):
        return llm.generate("Hello", seed=seed, max_tokens=3)[0].text

    async def notebook():
        return [ask(seed) for seed in range(4)]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, range(4))) == asyncio.run(notebook())


def test_a_stream_takes_one_prompt(llm):
    with pytest.raises(RequestError, match="one prompt, not 2"):
        llm.stream(["a", "b"])


def test_a_dropped_stream_is_cancelled(llm):
    aborted = llm._model.metrics.finished["abort"]._value
    before = aborted.get()
    next(llm.stream("Hello", **ENDLESS))
    wait_for(lambda: aborted.get() == before + 1)
    assert is_idle(llm)


@pytest.mark.parametrize(
    ("prompts", "fields", "error", "message"),
    [
        (["a", ""], ENDLESS, RequestError, "at index 1: the prompt is empty"),
        ("a", {"max_tokens": 10**6, "min_tokens": 10**6}, ContextError, "context length is 8192"),
        ("a", {"temprature": 0}, RequestError, "temprature is not supported"),
        ("a", {"params": {"temperature": 0}}, RequestError, "params is not supported"),
        ("a", {"sampling_params": {"greedy": True}}, RequestError, "greedy is not supported"),
        ("a", {"top_p": float("nan")}, RequestError, "top_p"),
        ("a", {"stream": True}, RequestError, "stream"),
        ("a", {"prompt_embeds": "b"}, RequestError, "prompt_embeds must be given"),
        ("a", {"seed": object()}, RequestError, "seed cannot hold"),
        ("a", {"sampling_params": [{}, {}]}, RequestError, "a list of 1"),
        ("caf\udce9", {}, RequestError, "prompt"),
        (None, {}, RequestError, "prompt"),
    ],
)
def test_bad_requests_name_the_cause(llm, prompts, fields, error, message):
    with pytest.raises(error, match=message):
        llm.generate(prompts, **fields)
    assert is_idle(llm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": 1}, "port is not an option"),
        ({"quantization": "int3"}, "quantization: .*int8"),
        ({"max_num_seqs": 0}, "0 is not positive"),
        ({}, "architecture .* is not supported"),
    ],
)
def test_a_failed_start_names_the_cause(tmp_path, options, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    children = psutil.Process().children()
    with pytest.raises(OnwardError, match=message):
        LLM(tmp_path, **options)
    assert psutil.Process().children() == children


HOST = """
import gc, logging, multiprocessing, os, signal, sys, threading, time
import psutil, pytest
from onward import LLM, OnwardError

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    logs = [list(logging.getLogger(name).handlers) for name in ("", "onward")]
    return handlers, logs, dict(os.environ), multiprocessing.get_start_method(allow_none=True)

def when_busy(action):
    def wait():
        while not engine.is_busy(0):
            time.sleep(0.01)
        action()
    threading.Thread(target=wait).start()

before, endless = state(), {"max_tokens": 8000, "ignore_eos": True}
llm = LLM(sys.argv[1])
engine = llm._model.engine
when_busy(lambda: os.kill(os.getpid(), signal.SIGINT))
with pytest.raises(KeyboardInterrupt):
    llm.generate(["Hello"] * 1000, **endless)
while engine.is_busy(0):
    time.sleep(0.01)
assert llm.generate("Hello")
when_busy(llm.close)
with pytest.raises(OnwardError, match="closed"):
    llm.generate("Hello", **endless)
llm.close()
with pytest.raises(OnwardError, match="closed"):
    llm.chat("Hello")

stream = LLM(sys.argv[1]).stream("Hello", **endless)
gc.collect()
next(stream)
del stream
while psutil.Process().children():
    time.sleep(0.01)
assert state() == before
"""


@pytest.mark.slow
def test_ctrl_c_closing_and_collection_leave_nothing(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-W", "error", "-c", HOST, tiny_model]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert not re.search("(?i)warning|error|exception|task", result.stderr)
    assert not list(tmp_path.glob("onward-*"))


def test_vllms_ways_of_asking(llm):
    params = SamplingParams(temperature=0, ignore_eos=True)
    params.max_tokens = 2
    assert params.max_tokens == params["max_tokens"]
    [plain] = llm.generate("Once upon a", params)
    assert len(plain.outputs[0].token_ids) == 2
    wrapped = [{"prompt": "Once upon a"}, {"prompt_token_ids": plain.prompt_token_ids}]
    assert [result.text for result in llm.generate(wrapped, params)] == [plain.text] * 2
    for unlimited in ({"max_tokens": None}, {"n_predict": -1}):
        [result] = llm.generate("a", guided_regex="1{20}", **unlimited)  # A token for each digit.
        assert result.text == "1" * 20
