"""Against a stand-in for the hub: a cached model does not wait for it, yet an adapter is found."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from onward_protocol.errors import OnwardError
from onward_protocol.hub import model_files
from onward_protocol.hub.model_files import ModelFiles

WEIGHTS = ("model.safetensors", "vae/model.safetensors")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.split("/", 5)[5]
        hub.asked.append(name)
        if hub.fault == "silence":
            hub.closing.wait()
            return
        self.send_response(hub.fault or (200 if name in hub.files else 404))
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
        self.send_header("Content-Length", "2")
        if not hub.fault and name not in hub.files:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With a model that is cached, but whose adapter nobody has asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.fault = {"config.json", *WEIGHTS}, [], None
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        try:
            for name in WEIGHTS:
                ModelFiles("some/model").require(name)
            server.asked.clear()
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.mark.parametrize("fault", [401, 429, 503, "silence"])
def test_a_hub_that_is_down_is_asked_once(hub, fault):
    hub.fault, files = fault, ModelFiles("some/model")
    files.refuse_adapter()
    files.refuse_adapter("vae")
    assert len(hub.asked) <= 1


def test_the_answer_is_cached(hub, monkeypatch):
    monkeypatch.setattr(model_files, "_PROBE_SECONDS", 60)
    ModelFiles("some/model").refuse_adapter()
    hub.asked.clear()
    ModelFiles("some/model").refuse_adapter()
    assert not hub.asked


def test_an_adapter_beside_cached_weights(hub, monkeypatch):
    monkeypatch.setattr(model_files, "_PROBE_SECONDS", 60)
    hub.files.add("adapter_config.json")
    for hub.fault in (None, 503):
        with pytest.raises(OnwardError, match="has an adapter"):
            ModelFiles("some/model").refuse_adapter()
