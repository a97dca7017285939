"""With real processes: a server keeps to the files that it started with, or says why it cannot."""

import hashlib
import json
import os
import shutil
import stat
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from onward import LLM, OnwardError
from onward.offline.batch import _model_version, run_batch
from onward.offline.batch_input import read_lines
from onward.options import ModelOptions
from onward_protocol import ForwardInput, WorkerClient
from tests.checkpoints import flip_one_bit
from tests.launch import Command, Server, wait_for

LONG = {"max_tokens": 1500, "temperature": 0.9, "seed": 5, "extra": {"ignore_eos": True}}


@pytest.fixture
def model(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def long_folder(tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    return folder


def interrupted(server, change):
    """The text of a stream whose worker is killed after `change`."""
    stream = server.complete("Hello", stream=True, **LONG)
    first, worker = next(stream), server.children()["onward-worker-0"]
    worker.suspend()
    change()
    worker.kill()
    return "".join(chunk.choices[0].text for chunk in (first, *stream))


@pytest.mark.slow
def test_a_copy_recovers_and_other_weights_end_the_server(model, tiny_model, long_folder):
    def copy_again():
        shutil.rmtree(model)
        shutil.copytree(tiny_model, model)
        (model / "generation_config.json").write_text('{"top_k": 1}')  # The server keeps its own.

    environment = os.environ | {"TMPDIR": str(long_folder)}
    with Server(model, "--speculate", "off", env=environment) as server:
        [sockets] = [path.parent for path in long_folder.glob("*/server")]
        assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
        text = interrupted(server, copy_again)
        assert server.metric("onward:replica_restarts_total") == 1
        assert text == server.complete("Hello", **LONG).choices[0].text
        cause = "model.safetensors of the model is not the same as when the server started"
        with pytest.raises(openai.APIError, match=cause):
            interrupted(server, lambda: flip_one_bit(model / "model.safetensors"))
        assert server.process.wait(60) == 1
        assert cause in server.output().splitlines()[-1]


@pytest.mark.slow
def test_the_other_replicas_serve_on_without_one_that_differs(model):
    with Server(model, "--speculate", "off", "--data-parallel-size", 2) as server:
        expected = server.complete("Hello", **LONG).choices[0].text
        assert interrupted(server, lambda: flip_one_bit(model / "model.safetensors")) == expected
        server.wait_for_output("replica 0: model.safetensors of the model is not the same")
        assert server.http.get("/health").is_success


@pytest.mark.slow
def test_a_change_between_the_servers_reading_and_the_workers(model):
    with Command("serve", model, "--port", 0, "--speculate", "off") as command:
        worker = wait_for(lambda: command.children().get("onward-worker-0"))
        worker.suspend()
        [listener] = psutil.Process(command.process.pid).net_connections("tcp")
        health = httpx.get(f"http://127.0.0.1:{listener.laddr.port}/health", timeout=120)
        assert health.status_code == 503
        (model / "generation_config.json").write_text("{}")
        worker.resume()
        assert command.process.wait(300) == 1
        assert "generation_config.json of the model changed while it was" in command.output()


@pytest.mark.slow
def test_a_worker_alone_at_a_long_path(tiny_model, long_folder):
    address = f"ipc://{long_folder}/worker"
    with Command("worker", tiny_model, "--bind", address), WorkerClient(address) as client:
        assert client.forward(ForwardInput.from_prompts([[5]], 32)).logits.shape == (1, 49152)
        assert [stat.S_IMODE(path.stat().st_mode) for path in long_folder.iterdir()] == [0o600] * 2
    assert not list(long_folder.iterdir())


def test_an_adapter_alone_is_named_in_python(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(OnwardError, match="has an adapter"):
        LLM(tmp_path)


def test_batch_outputs_resume_by_either_version(tmp_path):
    """The shorter one is from samples, which miss a small change."""
    (model := tmp_path / "model").mkdir()
    (model / "model.safetensors").write_bytes(bytes(4 << 20))
    source, target, options = tmp_path / "in", tmp_path / "out", ModelOptions(str(model))
    request = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    source.write_text(json.dumps(request | {"body": {"prompt": "a"}}))
    [(line, _)] = read_lines(source, options)

    def resume(version):
        answer = {"id": line.id, "error": None, "model_version": version}
        target.write_text(json.dumps(answer, separators=(",", ":")) + "\n")
        run_batch(options, source, target)

    older, newer = hashlib.sha256(bytes(1 << 20)).hexdigest()[:16], _model_version(options)
    resume(older)
    resume(newer)
    flip_one_bit(model / "model.safetensors")
    with pytest.raises(OnwardError, match="before the model's files changed"):
        resume(newer)


@pytest.mark.parametrize("part", [".", "2_Dense"])
def test_a_batch_minds_the_pickles_that_are_read(tmp_path, part):
    (tmp_path / part).mkdir(exist_ok=True)
    (pickle := tmp_path / part / "pytorch_model.bin").write_bytes(bytes(1 << 20))

    def is_noticed():
        before = _model_version(ModelOptions(str(tmp_path)))
        flip_one_bit(pickle)
        return _model_version(ModelOptions(str(tmp_path))) != before

    assert is_noticed()
    pickle.with_name("model.safetensors").touch()
    assert not is_noticed()
