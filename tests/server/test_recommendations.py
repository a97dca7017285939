"""Recommendations from tiny models, against the score that transformers gives each item."""

import json
import os
import random
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from onward import LLM, RequestError
from onward.endpoints.recommendations import RecommendationRequest
from onward.offline.batch import run_batch
from onward.options import ModelOptions
from onward_protocol.errors import OnwardError
from tests.checkpoints import save_tiny_llama
from tests.doc_examples import ROOT, examples, run_example
from tests.launch import Command, Server, wait_for

PAGE, PATH = "docs/guides/recommendations.md", "/v1/recommendations"
HISTORY, BROKEN_TOKEN = list(range(100, 140)), 7
_rng = random.Random(0)
ITEMS = {
    _rng.choice([n, f'sku "é" {n}']): _rng.choices(range(10, 16), k=_rng.randint(1, 4))
    for n in range(60)
}


def save_shop(folder, **options):
    save_tiny_llama(folder, dtype=torch.float32, **options)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][BROKEN_TOKEN] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    lines = (json.dumps({"id": name, "tokens": tokens}) for name, tokens in ITEMS.items())
    (folder / "catalogue.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_shop(tmp_path_factory.mktemp("shop"), vocab_size=300)


@pytest.fixture(scope="module")
def shop(folder):
    flags = ["--dtype", "float32", "--max-num-seqs", 8, "--max-queued-requests", 0]
    (edited := folder / "edited.jsonl").write_text((folder / "catalogue.jsonl").read_text())
    with Server(folder, "--catalogue", edited, *flags) as running:
        yield running
        assert "Traceback" not in running.output()


def post(shop, **fields):
    return shop.http.post(PATH, json={"prompt": HISTORY} | fields)


def recommend(shop, **fields):
    return {item["id"]: item["score"] for item in post(shop, **fields).json()["data"]}


def test_a_wide_search_gives_the_best_items_with_transformers_scores(shop, folder):
    model, expected = AutoModelForCausalLM.from_pretrained(folder), {}
    for name, tokens in ITEMS.items():
        logits = model(torch.tensor([HISTORY + tokens])).logits[0, len(HISTORY) - 1 : -1]
        expected[name] = logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()
    found = recommend(shop, n=512)
    assert found == pytest.approx(expected, abs=1e-4)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    ranked = list(found)
    assert list(recommend(shop, beam_width=64)) == ranked[:10]
    assert list(recommend(shop, n=3, exclude=[*ranked[:-3], "?", 10**4000])) == ranked[-3:]
    assert recommend(shop, exclude=ranked) == {}


def test_an_answer_does_not_depend_on_its_batch_and_a_nan_fails_alone(shop):
    bodies = [{"prompt": HISTORY[n:], "n": 1 + n**3} for n in range(7)]
    alone = [post(shop, **body).json() for body in bodies]
    restarts = shop.metric("onward:replica_restarts_total")
    with ThreadPoolExecutor(8) as pool:
        broken = pool.submit(post, shop, prompt=[BROKEN_TOKEN, 5])
        assert list(pool.map(lambda body: post(shop, **body).json(), bodies)) == alone
    assert broken.result().status_code == 500
    assert "NaN" in broken.result().text
    assert [post(shop, **body, cache_salt="new").json() for body in bodies] == alone
    assert shop.metric("onward:replica_restarts_total") == restarts


def test_usage_metrics_and_the_log(shop):
    before = shop.metric("vllm:prompt_tokens_total")
    reply, _ = (post(shop, prompt=[9] * 50).json() for _ in range(2))
    assert reply["usage"] == {"prompt_tokens": 50, "total_tokens": 50}
    assert reply["model"] == shop.model
    assert shop.metric("vllm:prompt_tokens_total") == before + 100
    shop.wait_for_output(f"path={PATH} outcome=200 prompt_tokens=50 cached_tokens=[1-9]")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": "boots"}, "no tokenizer"),
        ({"prompt": []}, "empty"),
        ({"prompt": [300]}, "0 to 299"),
        ({"n": 0}, "n: "),
        ({"n": 513}, "512"),
        ({"beam_width": 9}, "at least n"),
        ({"exclude": "sku"}, "exclude: "),
        ({"exclude": [1.5]}, "exclude.0"),
        ({"exclude": [1] * 65537}, "65536"),
        ({"exclude": ["a" * (1 << 20)]}, "1 MiB"),
        ({"temperature": 1}, "temperature is not supported"),
    ],
)
def test_refusals(shop, fields, words):
    response = post(shop, **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_the_limits_and_the_other_endpoints(shop):
    longest = shop.client.models.list().data[0].max_model_len
    most = [f"{n:012}" for n in range(65536)]
    assert len(recommend(shop, prompt=[9] * longest, n=512, exclude=most)) == len(ITEMS)
    assert post(shop, prompt=[9] * (longest + 1)).json()["error"]["code"].startswith("context")
    assert post(shop, model="other").status_code == 404
    assert PATH in shop.http.post("/v1/completions", json={"prompt": [1]}).text
    assert shop.http.post("/tokenize", json={"prompt": "Hi"}).status_code == 400


@pytest.mark.slow
def test_requests_queue_leave_time_out_and_outlive_a_crash_and_an_edit(shop, folder):
    def count_open():
        return sum(shop.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting"))

    def aborted():
        return shop.metric("vllm:request_success_total", finished_reason="abort")

    expected, before, worker = recommend(shop), aborted(), shop.children()["onward-worker-0"]
    (folder / "edited.jsonl").write_text('{"id": "half-written", "tokens": [1]}')
    worker.suspend()
    with ThreadPoolExecutor(8) as pool:
        try:
            body, url = json.dumps({"prompt": HISTORY}), shop.http.base_url
            head = f"POST {PATH} HTTP/1.1\r\ncontent-length: {len(body)}\r\n"
            with socket.create_connection((url.host, url.port)) as connection:
                connection.sendall(f"{head}content-type: application/json\r\n\r\n{body}".encode())
                wait_for(count_open)
            wait_for(lambda: aborted() == before + 1)
            assert post(shop, timeout=0.01).status_code == 408
            pending = [pool.submit(recommend, shop) for _ in range(8)]
            wait_for(lambda: count_open() >= 8)
            assert post(shop).status_code == 429
        finally:
            worker.kill()
    assert [future.result() for future in pending] == [expected] * 8


@pytest.mark.slow
def test_a_bad_catalogue_ends_the_start_in_one_line(folder, tmp_path):
    (path := tmp_path / "items.csv").write_text("id,tokens\na,1 2\nb,300")
    with Command("serve", folder, "--port", 0, "--catalogue", path) as command:
        assert command.process.wait(120) == 1
        [line] = command.output().splitlines()
    assert f"{path}: line 3: the token 300 is outside" in line


def test_a_catalogue_that_cannot_be_copied_is_refused(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, words in {"pipe": "not a regular file", "absent": "absent: No such file"}.items():
        with pytest.raises(OnwardError, match=words):
            LLM(folder, catalogue=tmp_path / name)


def test_a_batch_answers_as_the_server_and_resumes_only_with_its_catalogue(shop, folder, tmp_path):
    source, target, catalogue = (tmp_path / name for name in ("in", "out", "items"))
    text = (folder / "catalogue.jsonl").read_text() + ("\n" + " " * 99_999) * 100
    catalogue.write_text(text + "  " + " " * 5000)
    body = {"prompt": HISTORY, "n": 3}
    source.write_text(json.dumps({"custom_id": "a", "url": PATH, "body": body}))
    options = ModelOptions(str(folder), catalogue=str(catalogue), dtype="float32")
    for _ in range(2):
        run_batch(options, source, target)
        assert json.loads(target.read_text())["response"]["body"] == post(shop, **body).json()
    catalogue.write_text(text + " \n" + " " * 5000)  # Where `fingerprint` takes no sample.
    with pytest.raises(OnwardError, match="files changed"):
        run_batch(options, source, target)


def test_the_python_api_takes_texts_and_fields_for_each(tmp_path):
    ids = AutoTokenizer.from_pretrained(save_shop(tmp_path))("red boots").input_ids
    with LLM(tmp_path, catalogue=tmp_path / "catalogue.jsonl", dtype="float32") as llm:
        [best] = llm.recommend("red boots", n=4, beam_width=64)
        assert len(best) == 4
        each = [{"n": 2}, {"n": 3, "exclude": {best[0].id}}]
        assert llm.recommend([ids, ids], each, beam_width=64) == [best[:2], best[1:]]
        assert llm.recommend(ids, n=4, beam_width=64, exclude=[10**5000]) == [best]
        prompts = [{"prompt": "red boots"}, {"prompt_token_ids": ids}]
        assert llm.recommend(prompts, n=4, beam_width=64) == [best, best]
        with pytest.raises(RequestError, match="recommend"):
            llm.generate("Hi")


def test_the_docs_list_every_field_and_their_request_runs(shop):
    [code] = examples(PAGE, "bash")
    reply = json.loads(run_example(code, "bash", {"http://127.0.0.1:8000": shop.url}))
    assert len(reply["data"]) == 5
    page = (ROOT / PAGE).read_text()
    assert [name for name in RecommendationRequest.model_fields if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_the_example_beats_the_most_popular_items(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, ROOT / "examples/recommender.py", "shop", "--steps", "100"]
    output = subprocess.check_output(command, text=True, timeout=300)
    popular, ours = map(float, re.findall(r"Recall at 10, .*: (\S+)", output))
    assert ours > 2 * popular > 0
    [code] = examples(PAGE, "python")
    assert run_example(code, "python", {}).count("(") == 5
