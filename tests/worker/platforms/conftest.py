import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from onward_worker.kernels import dispatch
from tests.checkpoints import TINY_LLAMA, save_tiny_llama


@pytest.fixture(scope="session")
def vendor_site(tmp_path_factory):
    """A folder into which pip has installed the toy vendor's plug-in."""
    folder = tmp_path_factory.mktemp("vendor")
    source = shutil.copytree(Path(__file__).with_name("toy_vendor"), folder / "source")
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def toy(vendor_site, monkeypatch):
    """The plug-in's runtime, visible to this test and to the processes that it starts."""
    monkeypatch.syspath_prepend(vendor_site)
    monkeypatch.setenv("PYTHONPATH", str(vendor_site), prepend=":")
    runtime = importlib.import_module("toy_vendor.runtime")
    runtime.log.clear()
    return runtime


@pytest.fixture(autouse=True)
def _surroundings():
    """These tensors are too small to repay waking a second thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    dispatch.use_platform(None)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return save_tiny_llama(folder, vocab_size=512, max_position_embeddings=2048)


@pytest.fixture
def config_only(tmp_path):
    """A model with no weights, for --load-format dummy."""
    LlamaConfig(architectures=["LlamaForCausalLM"], **TINY_LLAMA).save_pretrained(tmp_path)
    return str(tmp_path)
