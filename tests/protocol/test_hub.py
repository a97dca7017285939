"""Against a stand-in for the hub: a cached model does not wait for it, yet an adapter is found."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest

from onward_protocol.errors import OnwardError
from onward_protocol.hub import model_files
from onward_protocol.hub.model_files import ModelFiles
from tests.gguf_files import write_stub

WEIGHTS = ("model.safetensors", "vae/model.safetensors")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.split("/", 5)[5]
        hub.asked.append(name)
        if hub.fault == "silence":
            hub.closing.wait()
            return
        self.send_response(hub.fault or (200 if name in hub.files else 404))
        if name in hub.files or not hub.is_mirror:
            self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
        self.send_header("Content-Length", str(len(self.content)))
        if not hub.fault and name not in hub.files and not hub.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        if "/tree/" not in self.path:
            self.do_HEAD()
            self.wfile.write(self.content)
            return
        self.server.asked.append("a listing")
        files = [{"type": "file", "path": n, "size": 2, "oid": "0"} for n in self.server.files]
        self.send_response(200 if self.server.lists else 403)
        self.end_headers()
        self.wfile.write(json.dumps(files).encode())

    @property
    def content(self):
        return self.server.contents.get(self.path.split("/", 5)[5], b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With a model that is cached, but whose adapter nobody has asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.fault = {"config.json", *WEIGHTS}, [], None
        server.contents, server.lists, server.closing = {}, True, threading.Event()
        server.is_mirror = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # Its shared client must not be made while the address is the stand-in's, and keep that.
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        for name, value in {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            # Or else the client asks for a list of agents, and keeps the reply in the real HF_HOME.
            "HF_HUB_DISABLE_TELEMETRY": True,
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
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


def test_nor_does_a_pickled_model_wait_for_it(hub):
    weights = ModelFiles("some/model").require("model.safetensors")
    weights.rename(weights.with_name("pytorch_model.bin"))
    hub.fault = 503
    ModelFiles("some/model").refuse_adapter()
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


@pytest.mark.parametrize(("fault", "is_asked_again"), [(None, False), (503, True)])
def test_only_a_mirrors_404_spares_asking_again(hub, monkeypatch, fault, is_asked_again):
    monkeypatch.setattr(model_files, "_absent", set())
    monkeypatch.setattr(model_files, "_PROBE_SECONDS", 60)
    hub.is_mirror, hub.fault, earlier = True, fault, set(threading.enumerate())
    model_files.ask_ahead("some/model", None)
    for thread in set(threading.enumerate()) - earlier:
        if thread.name.endswith("(ask)"):
            thread.join()
    assert sorted(hub.asked) == ["adapter_config.json", "modules.json"]
    hub.fault, files = None, ModelFiles("some/model")
    files.refuse_adapter()
    assert files.find("modules.json") is None
    assert (len(hub.asked) > 2) == is_asked_again


@pytest.fixture
def gguf_hub(hub, tmp_path):
    (folder := tmp_path / "repository/Q8_0").mkdir(parents=True)
    write_stub(folder / "model-Q8_0.gguf", split_max_tensors=1)
    write_stub(folder.parent / "model.q4_k_m.gguf")
    paths = folder.parent.rglob("*.gguf")
    hub.contents = {str(path.relative_to(folder.parent)): path.read_bytes() for path in paths}
    hub.files = set(hub.contents)
    return hub


def test_a_tag_is_found_in_the_listing_and_then_in_the_cache(gguf_hub):
    with pytest.raises(OnwardError, match="give one of Q8_0, q4_k_m, as in some/Model-GGUF:Q8_0"):
        ModelFiles("some/Model-GGUF")
    first = ModelFiles("some/Model-GGUF:Q8_0")
    assert [path.name[-19:-14] for path in first.gguf.paths] == ["00001", "00002"]
    assert len(ModelFiles("some/Model-GGUF:Q4_K_M").gguf.paths) == 1
    gguf_hub.asked.clear()
    assert ModelFiles("some/Model-GGUF:q8_0").gguf.paths == first.gguf.paths
    assert ModelFiles("some/Model-GGUF", pin=first.pin).gguf.paths == first.gguf.paths
    assert not gguf_hub.asked


@pytest.mark.parametrize("name", ["model.q4_k_m.gguf", "gguf/model.q4_k_m.gguf"])
def test_a_repository_of_one_gguf_model_needs_no_tag(gguf_hub, name):
    gguf_hub.files = {name, "README.md", "config.json"}
    gguf_hub.contents[name] = gguf_hub.contents["model.q4_k_m.gguf"]
    assert ModelFiles("some/Model-GGUF").pin == f"{'a' * 40}/{name}"
    gguf_hub.asked.clear()
    assert ModelFiles("some/Model-GGUF").gguf
    assert not gguf_hub.asked


def test_a_mirror_that_gives_no_listing(gguf_hub):
    gguf_hub.lists = False
    with pytest.raises(OnwardError, match="add its tag"):
        ModelFiles("some/Model-GGUF")
    assert ModelFiles("some/Model-GGUF:Q4_K_M").gguf.paths[0].name == "model.q4_k_m.gguf"
    with pytest.raises(OnwardError, match="tag Q2_K"):
        ModelFiles("some/Model-GGUF:Q2_K")
