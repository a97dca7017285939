import pytest
from transformers import AutoTokenizer

from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import SMOL_135M, save_tiny_llama
from tests.launch import Server


@pytest.fixture(scope="session")
def server():
    with Server(SMOL_135M) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture(scope="session")
def tight_server():
    """Small steps, a short context, a cache of about 300 tokens, msgpack, and no drafts."""
    flags = "--max-num-batched-tokens 24 --max-model-len 128 --kv-cache-memory-bytes 7500000"
    flags += " --transport msgpack --no-enable-prefix-caching --served-model-name tight"
    flags += " --speculate off"
    with Server(SMOL_135M, *flags.split()) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def reference_tokenizer():
    files = ModelFiles(SMOL_135M)
    files.require("tokenizer.json")
    files.require("tokenizer_config.json")
    return AutoTokenizer.from_pretrained(files.folder)
