"""A GGUF model through the commands and the Python API."""

import signal

import numpy as np
import pytest
import torch
from transformers import BertModel, RobertaForSequenceClassification

from onward import LLM
from onward.offline.batch import _model_version
from onward.options import ModelOptions
from onward.replicas.ray.launcher import _anchored
from tests.checkpoints import flip_one_bit, save_tiny, save_tiny_llama
from tests.gguf_files import convert, quantized, smol_vocabulary, write, write_stub
from tests.launch import Server


@pytest.mark.slow
def test_split_files_on_two_ranks_with_a_draft_and_a_crash(tmp_path):
    save_tiny_llama(tmp_path, dtype=torch.float32, max_position_embeddings=2048)
    metadata, tensors = convert(tmp_path, "llama", tokenizer=smol_vocabulary())
    write(
        tmp_path / "m-Q8_0.gguf", "llama", metadata, quantized(tensors, "Q8_0"), split_max_tensors=8
    )
    draft = write(tmp_path / "m-Q4_0.gguf", "llama", metadata, quantized(tensors, "Q4_0"))
    long = {"max_tokens": 600, "extra": {"ignore_eos": True}}
    with Server(f"{tmp_path}:Q8_0", "--draft-model", draft, "--tensor-parallel-size", 2) as server:
        choice = server.chat("Yes or no?", extra={"structured_outputs": {"choice": ["yes", "no"]}})
        assert choice.choices[0].message.content in ("yes", "no")
        expected = server.complete("Hello", **long).choices[0].text
        stream = server.complete("Hello", stream=True, **long)
        first = next(stream)
        server.children()["onward-worker-1"].send_signal(signal.SIGKILL)
        assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == expected


@pytest.mark.slow
def test_an_embedder_pools_as_its_file_says(tmp_path):
    save_tiny(tmp_path, BertModel, dtype=torch.float32, vocab_size=300, type_vocab_size=1)
    metadata, tensors = convert(tmp_path, "bert", {"pooling_type": 2, "attention.causal": False})
    tensors["token_types.weight"] = tensors["token_types.weight"][0]  # As llama-quantize leaves it.
    with LLM(write(tmp_path / "m.gguf", "bert", metadata, tensors), dtype="float32") as llm:
        [vector] = llm.embed([[5, 6, 7]], add_special_tokens=False)
    with torch.no_grad():
        first = BertModel.from_pretrained(tmp_path)(torch.tensor([[5, 6, 7]]))[0][0, 0]
    np.testing.assert_allclose(vector, first / first.norm(), atol=1e-5)


@pytest.mark.slow
def test_a_reranker_scores_as_its_checkpoint(tmp_path):
    sizes = {"vocab_size": 300, "type_vocab_size": 1, "num_labels": 1, "pad_token_id": 1}
    save_tiny(tmp_path, RobertaForSequenceClassification, dtype=torch.float32, **sizes)
    metadata, tensors = convert(tmp_path, "bert", {"context_length": 64})
    tensors["position_embd.weight"] = tensors["position_embd.weight"][2:66]
    tensors["cls.output.weight"] = tensors["cls.output.weight"][0]
    with LLM(write(tmp_path / "m.gguf", "bert", metadata, tensors), dtype="float32") as llm:
        [score] = llm.score("ab", ["#"])
    with torch.no_grad():
        model = RobertaForSequenceClassification.from_pretrained(tmp_path)
        expected = model(torch.tensor([[256, 2]])).logits.sigmoid().item()
    assert score == pytest.approx(expected, abs=1e-5)


def test_a_batch_knows_when_the_file_has_changed(tmp_path):
    path, options = write_stub(tmp_path / "m-Q8_0.gguf"), ModelOptions(f"{tmp_path}:Q8_0")
    before = _model_version(options)
    assert _model_version(options) == before
    flip_one_bit(path)
    assert _model_version(options) != before


@pytest.mark.parametrize("method", ["awq", "AWQ", "gptq_marlin", "compressed-tensors", "gguf"])
def test_the_flag_may_name_a_checkpoints_method_as_in_vllm(method):
    assert ModelOptions("m", quantization=method) == ModelOptions("m")


def test_a_path_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    worker = ModelOptions("~/m:Q8_0", draft_model="~/d.gguf").replica_config().worker
    assert (worker.model, worker.draft_model) == ("/home/me/m:Q8_0", "/home/me/d.gguf")


def test_other_nodes_get_a_whole_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    write_stub(tmp_path / "m.gguf")
    names = ["m.gguf", "folder:Q8_0"]
    assert list(map(_anchored, names)) == [f"{tmp_path}/{name}" for name in names]
    assert _anchored("some/model:Q8_0") == "some/model:Q8_0"
