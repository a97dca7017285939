"""Embeddings and reranking with real models, against transformers."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, LlamaModel

from onward import LLM, OnwardError, RequestError
from onward.endpoints.embeddings import EmbeddingRequest
from onward.endpoints.rerank import RerankRequest
from onward.offline.batch import run_batch
from onward.options import ModelOptions
from tests.checkpoints import save_tiny
from tests.doc_examples import ROOT, examples, run_example
from tests.launch import Server, wait_for
from tests.sentence_files import add_modules

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAGE = "docs/guides/embeddings.md"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Grüße aus Köln 👋 東京",
    "The river runs past the old mill, and on to the sea. " * 15,
]
LONG = "Trains leave the station every hour. " * 100
CUT = {"truncate_prompt_tokens": -1}


def serve(model):
    with Server(model) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture(scope="module")
def embedder():
    yield from serve(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    yield from serve(RERANKER)


def embed(server, inputs, extra=None, **options):
    create = server.client.embeddings.create
    reply = create(model=server.model, input=inputs, extra_body=extra, **options)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data], np.float32)


def rerank(server, query, documents, **fields):
    body = {"model": server.model, "query": query, "documents": documents} | fields
    return server.client.post("/rerank", cast_to=object, body=body)


def scores(reply):
    return [r["relevance_score"] for r in sorted(reply["results"], key=lambda r: r["index"])]


def mean_pooled(texts):
    tokens = AutoTokenizer.from_pretrained(EMBEDDER)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    rows = AutoModel.from_pretrained(EMBEDDER)(**tokens).last_hidden_state.detach()
    sums = (rows * tokens.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(sums).numpy()


def test_embeddings_agree_with_transformers(embedder):
    texts = [*TEXTS, LONG]
    errors = embed(embedder, texts, CUT) - mean_pooled(texts)
    assert np.linalg.norm(errors, axis=1).max() < 0.01
    short = embed(embedder, LONG, {"truncate_prompt_tokens": 9})
    assert np.array_equal(short, embed(embedder, "Trains leave the station every hour."))


def test_a_vector_depends_on_no_batch_encoding_or_form_of_input(embedder):
    expected = embed(embedder, TEXTS)  # The client asks for base64.
    assert np.array_equal(embed(embedder, TEXTS, encoding_format="float"), expected)
    with ThreadPoolExecutor(4) as pool:
        alone = np.concatenate(list(pool.map(lambda text: embed(embedder, text), TEXTS)))
    assert np.array_equal(alone, expected)
    token_ids = AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS).input_ids
    assert np.array_equal(embed(embedder, token_ids), expected)
    assert np.array_equal(embed(embedder, token_ids[0]), expected[:1])
    bare = {"add_special_tokens": True}
    assert np.array_equal(embed(embedder, token_ids[0][1:-1], bare), expected[:1])
    # More than a request keeps open at a time.
    assert np.array_equal(embed(embedder, [""] * 700 + TEXTS), expected[[1] * 700 + [*range(5)]])


def test_dimensions_usage_and_metrics(embedder):
    start = embed(embedder, QUERY)[0, :100]
    cut = embed(embedder, QUERY, dimensions=100)[0]
    np.testing.assert_allclose(cut, start / np.linalg.norm(start), atol=1e-6)
    before = embedder.metric("vllm:prompt_tokens_total")
    usage = embedder.client.embeddings.create(model=EMBEDDER, input=[QUERY, "hi"]).usage
    assert usage.prompt_tokens == usage.total_tokens == 9 + 3
    assert embedder.metric("vllm:prompt_tokens_total") == before + 12
    embedder.wait_for_output("path=/v1/embeddings outcome=200 prompt_tokens=12 ")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("embeddings", {"input": ["a", LONG]}, 400, r"256 tokens, but input\[1\] .*truncate_"),
        ("embeddings", {"input": "a " * 3_000_000}, 400, "256 tokens"),
        ("embeddings", {"input": []}, 400, "at least 1"),
        ("embeddings", {"input": [[]]}, 400, "empty"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "at most 2048"),
        ("embeddings", {"input": [101, 30522, 102]}, 400, "from 0 to 30521"),
        ("embeddings", {"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[101, 102], [99999]]}, 400, r"input\[1\].*_ctx_length=False"),
        ("embeddings", {"input": "a", "dimensions": 385}, 400, "384"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, 400, "no prompt named"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, 400, "no room"),
        ("embeddings", {"input": [5], "truncate_prompt_tokens": 0}, 400, "empty"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 257}, 400, "256 tokens"),
        ("embeddings", {"input": "a", "model": "other"}, 404, "does not exist"),
        ("embeddings", {"input": TEXTS, "timeout": 1e-6}, 408, "timeout"),
        ("rerank", {"query": "a", "documents": [{"image": "a"}]}, 400, "image is not supported"),
        ("completions", {"prompt": "a"}, 400, "/v1/embeddings"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 400, "/v1/embed"),
        ("logits", {"prompt": "a"}, 400, "/v1/embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(embedder, path, body, status, words):
    response = embedder.http.post(f"/v1/{path}", json=body)
    assert response.status_code == status
    assert re.search(words, response.json()["error"]["message"])


def test_an_embedding_model_ranks_by_cosine(embedder):
    query, *documents = embed(embedder, [QUERY, *TEXTS])
    np.testing.assert_allclose(scores(rerank(embedder, QUERY, TEXTS)), documents @ query, atol=1e-6)


def test_a_client_that_leaves_cancels_its_texts(embedder):
    def aborted():
        return embedder.metric("vllm:request_success_total", finished_reason="abort")

    before, body = aborted(), json.dumps({"input": TEXTS[-1:] * 2000})
    head = f"POST /v1/embeddings HTTP/1.1\r\ncontent-length: {len(body)}\r\n"
    url = embedder.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}content-type: application/json\r\n\r\n{body}".encode())
        wait_for(lambda: embedder.metric("vllm:num_requests_running"))
        assert embed(embedder, QUERY).shape == (1, 384)  # It does not wait for them all.
    wait_for(lambda: aborted() > before + 1000)
    wait_for(lambda: embedder.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.slow
def test_a_request_outlives_a_crash(embedder):
    expected, worker = embed(embedder, TEXTS), embedder.children()["onward-worker-0"]
    worker.suspend()
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(embed, embedder, TEXTS)
        wait_for(lambda: embedder.metric("vllm:num_requests_running"))
        worker.kill()
    assert np.array_equal(pending.result(), expected)


def test_scores_agree_with_transformers(reranker):
    tokenizer = AutoTokenizer.from_pretrained(RERANKER, split_special_tokens=True)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    documents = [*TEXTS, "Berlin [SEP] Paris", LONG]
    for query, length in ((QUERY, 512), (TEXTS[2], 32)):
        pairs = [
            tokenizer([query], [text], truncation=True, max_length=length, return_tensors="pt")
            for text in documents
        ]
        reply = rerank(reranker, query, documents, truncate_prompt_tokens=length)
        assert reply["usage"]["total_tokens"] == sum(pair.input_ids.numel() for pair in pairs)
        expected = [model(**pair).logits.item() for pair in pairs]
        np.testing.assert_allclose(scores(reply), expected, atol=0.05)


def test_the_shape_of_a_ranking(reranker):
    [best, _] = rerank(reranker, QUERY, [{"text": text} for text in TEXTS], top_n=2)["results"]
    assert (best["index"], best["document"]) == (2, {"text": TEXTS[2]})
    [alone] = rerank(reranker, QUERY, TEXTS[2:3], top_n=9, return_documents=False)["results"]
    assert alone == {"index": 0, "relevance_score": best["relevance_score"]}
    with pytest.raises(openai.BadRequestError, match=r"documents\[1\]"):
        rerank(reranker, QUERY, ["a", LONG])
    with pytest.raises(openai.BadRequestError, match="/v1/rerank"):
        embed(reranker, QUERY)


def test_the_docs_run_and_list_every_field(embedder, reranker):
    for language, server in (("python", embedder), ("bash", reranker)):
        [code] = examples(PAGE, language)
        assert "Paris" in run_example(code, language, {"http://127.0.0.1:8000": server.url})
    page = (ROOT / PAGE).read_text()
    fields = EmbeddingRequest.model_fields | RerankRequest.model_fields
    assert [name for name in fields if f"`{name}`" not in page] == []


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """It has prompts and lower-cases its texts. Token 7 embeds as NaN."""
    folder = tmp_path_factory.mktemp("decoder")
    save_tiny(folder, LlamaModel)
    tensors = load_file(folder / "model.safetensors")
    tensors["embed_tokens.weight"][7] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    prompts = {"prompts": {"query": "Ask:", "document": "Read:"}, "default_prompt_name": "document"}
    modules = [("Pooling", {"include_prompt": False}), ("Normalize", {})]
    add_modules(folder, *modules, transformer={"do_lower_case": True}, whole=prompts)
    return folder


def test_the_python_api_follows_prompts_and_fails_only_the_bad_vector(decoder):
    tokenizer = AutoTokenizer.from_pretrained(decoder)
    model = AutoModel.from_pretrained(decoder, dtype=torch.float32)

    def expected(prompt, text):
        tokens = tokenizer(prompt + text, return_tensors="pt")
        rows = model(**tokens).last_hidden_state[0, len(tokenizer.encode(prompt)) :].detach()
        return torch.nn.functional.normalize(rows.mean(0), dim=0).numpy()

    query, document = expected("ask:", " who is it?"), expected("read:", " it is i")
    with LLM(decoder, dtype="float32", max_num_batched_tokens=8) as llm:
        with pytest.raises(OnwardError, match="NaN"):
            llm.embed([5, 7], add_special_tokens=False)
        np.testing.assert_allclose(llm.embed([" It is I"] * 3), [document] * 3, atol=1e-4)
        np.testing.assert_allclose(llm.embed({"prompt": " It is I"}), [document], atol=1e-4)
        np.testing.assert_allclose(
            llm.embed(" Who is it?", prompt_name="query")[0], query, atol=1e-4
        )
        np.testing.assert_allclose(
            llm.score(" Who is it?", " It is I"), [query @ document], atol=1e-4
        )
        with pytest.raises(RequestError, match=r"at index 1: .* empty"):
            llm.embed([[5], []], add_special_tokens=False)
        with pytest.raises(RequestError, match="add_special_tokens"):
            llm.embed([1, 5, 2])  # Its tokenizer frames no text, so nothing vouches for these.
        with pytest.raises(RequestError, match="embed or score"):
            llm.generate("Hi")


def test_a_batch_file_takes_both_urls(decoder, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": ["a", "b"], "dimensions": 8},
        "/v1/rerank": {"query": "a", "documents": ["b", "c", "d"]},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": b}) for url, b in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    run_batch(ModelOptions(str(decoder)), tmp_path / "in", tmp_path / "out")
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    answers = {record["custom_id"]: record["response"]["body"] for record in records}
    assert [len(entry["embedding"]) for entry in answers["/v1/embeddings"]["data"]] == [8, 8]
    assert len(answers["/v1/rerank"]["results"]) == 3
