"""Starting, failing and ending: one clear line, and nothing left behind."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from onward.generation.startup import VERDICT_SECONDS
from onward_protocol import ForwardInput, WorkerClient
from tests.launch import ONWARD, Command, Server, wait_for

TITLES = {"onward-scheduler", "onward-worker-0"}
ENDLESS = {"max_tokens": 8000, "extra": {"ignore_eos": True}}


def titled_children(command):
    wait_for(lambda: set(command.children()) >= TITLES)
    return {title: child for title, child in command.children().items() if title in TITLES}


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def socket_folder(command):
    """Found from the one ZeroMQ socket that the server binds."""
    sockets = psutil.Process(command.process.pid).net_connections("unix")
    [folder] = {Path(s.laddr).parent for s in sockets if s.laddr}
    return folder


def failure(*arguments, **environment):
    """What `onward serve` prints besides progress."""
    command = [ONWARD, "serve", "--port", "0", *map(str, arguments)]
    env = os.environ | environment
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    [line] = [line for line in result.stderr.splitlines() if "error" in line.lower()]
    assert result.stderr.endswith(line + "\n")
    return line


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", ONWARD, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "fastapi", "aiohttp"}
    assert all(name in result.stdout for name in ("serve", "worker", "bench"))


def test_what_runs_and_what_listens(server):
    children, front = titled_children(server), psutil.Process(server.process.pid)
    for process in (front, children["onward-scheduler"]):
        assert not any("libtorch" in region.path for region in process.memory_maps())
    sockets = [s for p in [front, *children.values()] for s in p.net_connections("inet")]
    [(host, port)] = [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN]
    assert (host, f"http://{host}:{port}") == ("127.0.0.1", server.url)
    assert socket_folder(server).stat().st_mode & 0o777 == 0o700


def test_idle_processes_block(server):
    def wake_ups():
        threads = [psutil.Process(t.id) for p in server.children().values() for t in p.threads()]
        return [(thread.num_ctx_switches(), thread.cpu_times()) for thread in threads]

    def is_still():
        before = wake_ups()
        time.sleep(0.5)
        return wake_ups() == before

    server.complete("Hello", max_tokens=2)
    assert wait_for(is_still, 20)


@pytest.mark.slow
def test_sigkill_while_loading_and_while_serving(tiny_model):
    shared_memory = set(Path("/dev/shm").iterdir())

    def kill_and_check(command):
        children, folder = titled_children(command), socket_folder(command)
        command.process.kill()
        wait_for(lambda: all(map(is_gone, children.values())))
        assert not folder.exists()
        assert set(Path("/dev/shm").iterdir()) <= shared_memory

    with Command("serve", tiny_model, "--port", 0) as loading:
        worker = titled_children(loading)["onward-worker-0"]
        sockets = psutil.Process(loading.process.pid).net_connections("tcp")
        [port] = [s.laddr.port for s in sockets]
        worker.suspend()
        health = httpx.get(f"http://127.0.0.1:{port}/health", timeout=60)
        worker.resume()
        assert health.status_code == 503
        assert health.json()["error"]["message"] == "the model is loading"
        kill_and_check(loading)
    with Server(tiny_model, "--port", port) as server:
        stream = server.complete("Hello", stream=True, **ENDLESS)
        next(stream)
        kill_and_check(server)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGINT, 0), (signal.SIGTERM, 600)])
def test_draining_ends_at_its_deadline_or_with_the_last_request(tiny_model, number, seconds):
    with Server(tiny_model, "--drain-seconds", seconds) as server:
        children, folder = titled_children(server), socket_folder(server)
        stream = server.complete("Hello", stream=True, **ENDLESS | {"max_tokens": 1500})
        server.process.send_signal(number)
        with nullcontext() if seconds else pytest.raises(openai.APIError, match="shutting down"):
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert all(map(is_gone, children.values()))
        assert not folder.exists()


@pytest.mark.slow
def test_stalled_clients_do_not_spoil_the_exit(tiny_model):
    with Server(tiny_model, "--drain-seconds", 0.1) as server:
        url, request = httpx.URL(server.url), {"prompt": [5] * 500, "all_positions": True}
        with (
            socket.create_connection((url.host, url.port)) as writer,
            server.http.stream("POST", "/v1/logits", json=request),
        ):
            writer.sendall(b"POST /v1/logits HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n")
            writer.sendall(b"Content-Type: application/json\r\n\r\n{")
            assert server.http.get("/health").is_success
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert "Traceback" not in server.output()


def test_a_bad_template_does_not_wait_for_the_model(tiny_model):
    with Command("serve", tiny_model, "--port", 0, "--chat-template", "{% for %}") as command:
        titled_children(command)["onward-worker-0"].suspend()
        assert command.process.wait(VERDICT_SECONDS) == 1
        assert "the chat template is invalid" in command.output()


@pytest.mark.parametrize("flags", [[], ["any", "--served-model-name"]])
def test_a_name_that_is_not_utf8(flags):
    assert r"caf\xe9 is not valid UTF-8" in failure(*flags, os.fsdecode(b"caf\xe9"))


def test_a_weights_file_in_place_of_its_folder(tiny_model):
    assert failure(f"{tiny_model}/model.safetensors").endswith(f"its folder, {tiny_model}")


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port}: Address already in use" in failure("any", "--port", port)


def test_a_missing_model():
    assert "of model nobody/nothing" in failure("nobody/nothing", HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_an_unsupported_model(tmp_path):
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "mamba" in failure(tmp_path).lower()


@pytest.mark.slow
def test_too_little_memory(tiny_model):
    assert "memory" in failure(tiny_model, "--kv-cache-memory-bytes", 2**50)


@pytest.mark.slow
def test_a_models_own_code_is_never_run(tiny_model, tmp_path):
    folder, mark = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoTokenizer": [None, "custom.Tokenizer"]}
    for file in (folder / "config.json", folder / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))
    with Server(folder) as server:
        assert server.complete("Hello", max_tokens=1).usage.completion_tokens == 1
    assert not mark.exists()


def test_a_missing_tokenizer(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    assert "cannot find tokenizer.json" in failure(folder)


@pytest.mark.slow
def test_a_cached_model_starts_with_no_network_and_little_shared_memory(server):
    cap = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", cap, "sh"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow namespaces")
    flags = ["--host", "0.0.0.0", "--port", 0, "--no-auth"]  # The namespace has no loopback.
    with Command("serve", server.model, *flags, prefix=isolated) as offline:
        offline.wait_for_output("serving")
        assert "retry" not in offline.output().lower()


@pytest.mark.slow
def test_a_worker_alone(tiny_model, tmp_path):
    address = f"ipc://{tmp_path}/w"
    with (
        Command("worker", tiny_model, "--bind", address, "--max-model-len", 64),
        WorkerClient(address) as client,
    ):
        batch = ForwardInput.from_prompts([[5, 6, 7]], client.info.block_size)
        assert client.info.max_model_len == 64
        assert client.forward(batch).logits.shape == (1, 49152)
