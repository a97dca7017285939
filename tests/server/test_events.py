"""A generation gives typed events, needs no API's request, and each writer only reshapes them."""

import asyncio
import json
import random
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from onward.endpoints.chat import ChatReply, ChatRequest
from onward.engine.budget import Reservation
from onward.engine.request import Caller, Usage
from onward.generation.events import (
    ChoiceFinish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from onward.generation.generation import Choice, OutputOptions
from onward.generation.planning import GenerationParams, plan_completion
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Tokenizer
from onward.offline.outputs import streamed_outputs, whole_output
from onward.structured.chat_format import OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.sampling import SamplerSettings
from tests.checkpoints import SMOL_135M
from tests.server.test_backpressure import run
from tests.server.tool_specs import FUNCTIONS

USE = ToolUse(FUNCTIONS, required=False, parallel=True)
OPTIONS = OutputOptions(OutputSpec(tool_use=USE, thinking="may"))
CALLS = [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Lima"})]
TEXT = "<think>Hm.</think>\n\nLet me see.\n" + "\n".join(
    TOOL_FORMATS["hermes"].write(*call) for call in CALLS
)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(ModelFiles(SMOL_135M))


def updates_of(tokenizer, text, reason="stop", cut_chance=0.0):
    """As if the model had written the text, and a reader had come after some of its tokens."""
    choice = Choice(0, Prompt([1]), SamplerSettings(max_tokens=999, seed=0), OPTIONS, tokenizer)
    rng, updates = random.Random(0), []
    for token in tokenizer.encode(text, add_special_tokens=False):
        choice.add(token, None)
        if rng.random() < cut_chance:
            updates.append(choice.take())
    choice.finish(reason)
    return [*updates, choice.take()]


def test_a_whole_choice_has_each_event_once_and_in_order(tokenizer):
    [update] = updates_of(tokenizer, TEXT)
    reasoning, text, *calls = update.content
    assert (reasoning, text) == (ReasoningDelta("Hm."), TextDelta("Let me see."))
    assert list(map(type, calls)) == [ToolCallStart, ToolCallDelta] * 2
    assert [event.index for event in calls] == [0, 0, 1, 1]
    pairs = zip(calls[::2], calls[1::2], strict=True)
    assert [(start.name, json.loads(delta.arguments)) for start, delta in pairs] == CALLS
    assert update.finish == ChoiceFinish("tool_calls")


@pytest.mark.parametrize(
    ("text", "ended", "reason"),
    [
        ("Hi", "stop", "stop"),
        (TEXT, "length", "length"),
        (TEXT[: TEXT.index("Lima")], "stop", "length"),
    ],
)
def test_only_whole_calls_finish_as_calls(tokenizer, text, ended, reason):
    *earlier, last = updates_of(tokenizer, text, ended, cut_chance=1)
    assert {update.finish for update in earlier} == {None}
    assert last.finish == ChoiceFinish(reason)


def replay(updates, **fields):
    """A chat reply over a generation that has these updates."""

    async def stream(_):
        for update in updates:
            yield [update]

    async def whole(_):
        return iter(updates)

    about = {"model": SimpleNamespace(name="m"), "prompts": [Prompt([1])], "n": 1, "usage": Usage()}
    generation = SimpleNamespace(stream=stream, whole=whole, options=OPTIONS, **about)
    return ChatReply(ChatRequest(messages=[{"role": "user", "content": ""}], **fields), generation)


def drain(generator):
    async def main():
        return [item async for item in generator]

    return asyncio.run(main())


def joined(messages):
    """As a client joins them."""
    calls = []
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if "id" in call:
            assert call.get("index", len(calls)) == len(calls)
            calls.append([call["function"]["name"], ""])
        calls[call.get("index", -1)][1] += call["function"]["arguments"]
    texts = ("".join(m.get(name) or "" for m in messages) for name in ("reasoning", "content"))
    return *texts, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("cut_chance", [0, 0.1, 0.5, 1])
def test_http_and_python_tell_the_same_however_the_updates_are_cut(tokenizer, cut_chance):
    [whole], parts = updates_of(tokenizer, TEXT), updates_of(tokenizer, TEXT, "stop", cut_chance)

    def body(reply):
        return b"".join(drain(reply.chunks(Reservation())))

    def as_message(output):
        return asdict(output) | {"content": output.text}

    *chunks, _, _ = body(replay(parts, stream=True)).split(b"\n\n")
    told = [
        [json.loads(body(replay([whole])))["choices"][0]["message"]],
        [json.loads(chunk.removeprefix(b"data:"))["choices"][0]["delta"] for chunk in chunks],
        [as_message(asyncio.run(whole_output(replay([whole]))).outputs[0])],
        [as_message(output) for [output] in drain(streamed_outputs(replay(parts)))],
    ]
    assert list(map(joined, told)) == [("Hm.", "Let me see.", CALLS)] * 4


def test_a_generation_is_planned_and_read_with_no_api():
    params = GenerationParams(n=2, seed=1, logprobs=0, ignore_eos=True, skip_special_tokens=False)

    async def work(model, _):
        streamed, whole = [
            await plan_completion(model, [Prompt([0, 1, 3])], params, Caller(), default_tokens=2)
            for _ in range(2)
        ]
        batches = [batch async for batch in streamed.stream(Reservation())]
        return batches, list(await whole.whole(Reservation())), streamed.usage

    ([accepted, *batches], wholes, usage), _ = run(work)
    assert (accepted, usage.prompt_tokens, usage.completion_tokens) == ([], 3, 4)
    assert [(whole.choice, whole.finish) for whole in wholes] == [
        (i, ChoiceFinish("length")) for i in (0, 1)
    ]
    for whole in wholes:
        parts = [update for batch in batches for update in batch if update.choice == whole.choice]
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [scored for part in parts for scored in part.logprobs] == list(whole.logprobs)
        assert [TextDelta("".join(e.text for part in parts for e in part.content))] == whole.content
