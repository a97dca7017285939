"""Images and `prompt_embeds` through real processes, on tiny models that read in small chunks."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from io import BytesIO

import numpy as np
import openai
import psutil
import pytest
import torch

from onward import LLM
from onward.engine.engine import Dispatcher
from onward.errors import RequestError
from tests.image_models import (
    IMAGE_TOKEN,
    Reference,
    chat_of,
    file_of,
    image_part,
    picture,
    save_tiny_qwen,
    save_tiny_smolvlm,
)
from tests.launch import Server

WIDE, TALL = picture(90, 57), picture(29, 61, seed=1)
TURNS = [["Compare", WIDE, "and", TALL], ["No."], [WIDE, "Again?"]]
SCORED = {"max_tokens": 12, "logprobs": True}


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return save_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def reference(qwen_folder):
    return Reference(qwen_folder)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    TALL.save((folder := tmp_path_factory.mktemp("site")) / "tall.png")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def qwen(qwen_folder, host):
    flags = "--dtype float32 --max-num-batched-tokens 24 --speculate 3"
    flags += f" --allowed-media-domains {host}"
    with Server(qwen_folder, *flags.split()) as running:
        yield running
        assert "Traceback" not in running.output()


def scores(choice):
    return [(entry.token, entry.logprob) for entry in choice.logprobs.content]


def assert_greedy_as_in_transformers(reference, turns, prompt, tokens, logprobs):
    inputs = reference.inputs(*turns)
    assert prompt == inputs["input_ids"][0].tolist()
    best = reference.logits(inputs, tokens)[len(prompt) - 1 : -1].log_softmax(1).max(1)
    assert tokens == best.indices.tolist()
    np.testing.assert_allclose(logprobs, best.values, atol=2e-4)


def test_a_chat_with_images_is_that_of_transformers(qwen, reference):
    reply = qwen.chat(chat_of(*TURNS), **SCORED, extra={"return_token_ids": True})
    [choice], prompt = reply.choices, reply.prompt_token_ids
    logprobs = [logprob for _, logprob in scores(choice)]
    assert_greedy_as_in_transformers(reference, TURNS, prompt, choice.token_ids, logprobs)
    assert qwen.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert (
        qwen.http.post("/tokenize", json={"messages": chat_of(*TURNS)}).json()["tokens"] == prompt
    )


def test_only_the_same_image_shares_a_prefix_and_no_cache_changes_an_answer(qwen):
    def ask(seed, salt):
        chat = chat_of([picture(80, 80, seed), "What is it?"])
        reply = qwen.chat(chat, **SCORED, extra={"cache_salt": salt})
        return scores(reply.choices[0]), reply.usage.prompt_tokens_details.cached_tokens

    (cold, _), (warm, reused), (other, shared) = ask(1, "a"), ask(1, "a"), ask(2, "a")
    assert warm == cold != other
    assert shared < 8  # The text before the image.
    assert reused > 100
    with ThreadPoolExecutor() as pool:
        together = pool.map(ask, [1, 2, 1], "bcd")
        qwen.chat("Only text.", max_tokens=20)
        assert list(together) == [(cold, 0), (other, 0), (cold, 0)]


def test_choices_beams_and_grammars(qwen, reference):
    chat, inputs = chat_of([TALL, "?"]), reference.inputs([TALL, "?"])
    one, three = (qwen.chat(chat, **SCORED, temperature=1, seed=1, n=n).choices for n in (1, 3))
    assert scores(one[0]) == scores(three[0]) != scores(three[1])
    beams = qwen.chat(
        chat, max_tokens=4, n=2, extra={"use_beam_search": True, "return_token_ids": True}
    )
    expected = reference.model.generate(
        **inputs, max_new_tokens=4, num_beams=2, num_return_sequences=2
    )
    assert [choice.token_ids for choice in beams.choices] == expected[:, -4:].tolist()
    form = {
        "type": "json_schema",
        "json_schema": {"name": "pet", "schema": {"enum": ["cat", "dog"]}},
    }
    assert json.loads(qwen.chat(chat, response_format=form).choices[0].message.content) in (
        "cat",
        "dog",
    )


def test_text_stays_text(qwen, reference):
    def tokens(messages):
        return qwen.http.post("/tokenize", json={"messages": messages}).json()["tokens"]

    spelled = tokens(chat_of([TALL, "<image> <ima", "ge>"]))
    assert spelled.count(IMAGE_TOKEN) == tokens(chat_of([TALL])).count(IMAGE_TOKEN)
    assert "<image> <image>" in reference.tokenizer.decode(spelled, skip_special_tokens=True)
    assert "Hello" in reference.tokenizer.decode(tokens([{"role": "user", "content": "Hello"}]))


def test_results_of_tools_keep_their_images_when_reordered(qwen):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    start = [*chat_of(["Look."]), {"role": "assistant", "tool_calls": calls}]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [image_part(image)]}
        for name, image in zip("ab", (WIDE, TALL), strict=True)
    ]
    first, second = (qwen.chat(start + r, **SCORED).choices[0] for r in (results, results[::-1]))
    assert scores(first) == scores(second)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([image_part(TALL), image_part(file_of(WIDE)[:-200])], "image 2 is a corrupt PNG"),
        ([image_part(TALL)] * 65, "65 images; the limit is 64"),
        ([image_part(picture(80, 80))] * 11, "maximum context length is 1024"),
        ([image_part(TALL, detail="ultra")], "detail"),
        ([image_part("ftp://images.invalid/a.png")], "needs a data, http or https URL"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals(qwen, parts, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        qwen.chat([{"role": "user", "content": parts}], stream=stream)


def test_a_listed_host_serves_as_a_data_url_does(qwen, host):
    parts = (image_part(f"http://{host}/tall.png"), image_part(TALL))
    remote, inline = (qwen.chat([{"role": "user", "content": [p]}], **SCORED) for p in parts)
    assert remote.choices == inline.choices


def test_a_timeout_covers_decoding(qwen):
    with pytest.raises(openai.APIStatusError, match=r"408.*timeout of 1e-06 s"):
        qwen.chat(chat_of([TALL]), extra={"timeout": 1e-6})


def test_a_large_photograph_fits_in_a_body(qwen):
    photograph = file_of(WIDE, "JPEG") + bytes(12 << 20)
    assert qwen.chat(chat_of([photograph]), max_tokens=1).usage.completion_tokens == 1


def saved(tensor):
    torch.save(tensor, file := BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def test_embeddings_answer_as_their_tokens_do(qwen, reference):
    prompts = [list(range(300, 370)), [17]]
    embeds = [saved(reference.model.get_input_embeddings()(torch.tensor(p))) for p in prompts]
    options = {"max_tokens": 12, "logprobs": 2, "temperature": 1, "seed": 3, "n": 2}
    expected = qwen.complete(prompts, **options)
    for _ in ("cold", "cached"):
        reply = qwen.complete("", **options, extra={"prompt_embeds": embeds})
        assert reply.choices == expected.choices
        assert reply.usage.prompt_tokens == 71
    assert reply.usage.prompt_tokens_details.cached_tokens >= 64


def test_no_penalty_counts_a_placeholder(qwen, reference):
    """The first stop token holds the places. Biases put it just ahead of a rival."""
    logits = qwen.http.post("/v1/logits", json={"prompt": [5], "picks": [[2, 9]]}).json()
    [[own, rival]] = logits["picked_logits"]
    options = {"max_tokens": 1, "logit_bias": {2: 50, 9: 50 + own - rival - abs(own) / 2}}
    rows = reference.model.get_input_embeddings()(torch.tensor([5]))
    extra = {"prompt_embeds": saved(rows), "repetition_penalty": 100}
    assert qwen.complete(None, **options, extra=extra).choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("tensor", "fields", "cause"),
    [
        (torch.zeros(2, 63), {}, "needs a row of 64"),
        (torch.zeros(0, 64), {}, "one or more tokens"),
        (torch.zeros(1025, 64), {}, "maximum context length"),
        (torch.full((2, 64), torch.nan), {}, "NaN or infinite"),
        (torch.zeros(2, 64), {"echo": True}, "echo needs a prompt's tokens"),
        (torch.zeros(2, 64), {"prompt_logprobs": 1}, "prompt_logprobs is not supported"),
    ],
)
def test_refused_embeddings(qwen, tensor, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        qwen.complete("", extra={"prompt_embeds": saved(tensor)} | fields)


@pytest.mark.slow
def test_an_answer_about_an_image_survives_a_crash(qwen):
    options = {"max_tokens": 200, "temperature": 1, "seed": 5, "extra": {"ignore_eos": True}}
    stream, text = qwen.chat(chat_of(*TURNS), stream=True, **options), ""
    for chunk in stream:
        if not text and chunk.choices[0].delta.content:
            qwen.children()["onward-worker-0"].kill()
        text += chunk.choices[0].delta.content or ""
    assert text == qwen.chat(chat_of(*TURNS), **options).choices[0].message.content
    assert "recovered, with 1 sequences open" in qwen.output()
    assert not [m for m in psutil.Process(qwen.process.pid).memory_maps() if "libtorch" in m.path]


@pytest.fixture(scope="module")
def smolvlm_folder(tmp_path_factory):
    return save_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def llm(smolvlm_folder):
    with LLM(smolvlm_folder, dtype="float32", max_num_batched_tokens=24, speculate=3) as running:
        yield running


def test_smolvlm_in_python(llm, smolvlm_folder):
    reference = Reference(smolvlm_folder)
    [result] = llm.chat(chat_of(*TURNS), temperature=0, **SCORED)
    [output], prompt = result.outputs, result.prompt_token_ids
    logprobs = [score.logprob for score in output.logprobs]
    assert_greedy_as_in_transformers(reference, TURNS, prompt, output.token_ids, logprobs)

    low = [{"role": "user", "content": [image_part(WIDE, detail="low")]}]
    assert llm.chat(low, max_tokens=1)[0].prompt_token_ids.count(IMAGE_TOKEN) == 9
    rows = reference.model.get_input_embeddings()(torch.tensor([5, 6, 7]))
    given, looked_up = llm.generate([{"prompt_embeds": rows}, [5, 6, 7]], temperature=0)
    assert given.outputs == looked_up.outputs
    with pytest.raises(RequestError, match="no matrix"):
        llm.generate({"prompt_embeds": [[1], [2, 3]]})


@pytest.fixture
def sent(monkeypatch):
    """Of each sequence that goes to the replica: its size, and how many are open with it."""
    record, open_sequence = [], Dispatcher.open

    def watch(dispatcher, sequence, request):
        open_sequence(dispatcher, sequence, request)
        # A beam has one row, and stays in the window until that has been read.
        record.append((sequence.submit.nbytes, len(request.sequences) + len(request.unread)))

    monkeypatch.setattr(Dispatcher, "open", watch)
    return record


def beams_of(llm, width):
    [result] = llm.chat(chat_of([TALL, "?"]), use_beam_search=True, n=width, max_tokens=3)
    return [output.token_ids for output in result.outputs]


def test_beams_take_turns_when_their_images_add_up(llm, smolvlm_folder, sent, monkeypatch):
    reference = Reference(smolvlm_folder)
    options = {"max_new_tokens": 3, "num_beams": 8, "num_return_sequences": 8}
    expected = reference.model.generate(**reference.inputs([TALL, "?"]), **options)[:, -3:].tolist()
    assert beams_of(llm, 8) == expected
    assert max(count for _, count in sent) == 8
    monkeypatch.setattr("onward.engine.stream.MAX_OPEN_MEDIA_BYTES", 3 * sent[0][0])
    sent.clear()
    assert beams_of(llm, 8) == expected
    assert len(sent) == 1 + 8 + 8
    assert max(count for _, count in sent) == 3


def test_a_search_too_wide_for_its_images_is_refused(llm, sent, monkeypatch):
    beams_of(llm, 1)
    monkeypatch.setattr("onward.generation.planning.MAX_BEAM_MEDIA_BYTES", 4 * sent[0][0])
    assert len(beams_of(llm, 4)) == 4
    with pytest.raises(RequestError, match=r"has 5 beams; .* of media the limit is 4"):
        beams_of(llm, 5)
