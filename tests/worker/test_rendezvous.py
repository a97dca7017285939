"""Ranks that would not compute the same model refuse each other."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from safetensors.torch import load_file, save_file
from torch.distributed import FileStore

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.parallel import Rank
from onward_worker.distributed import rendezvous
from onward_worker.kernels import platforms
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.tasks.loading import join_ranks
from tests.checkpoints import rewrite_config, save_tiny_llama


def join(folder, index, draft=None):
    rank = Rank(index, tensor_size=2, rendezvous=str(folder / "ranks"))
    config = WorkerConfig(str(folder / str(index)), "", rank=rank)
    return join_ranks(ModelLoader(config, platforms.detect("cpu")), draft)


def retrain(model):
    file = f"{model}/model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)


@pytest.mark.parametrize(
    ("alter", "what"),
    [(retrain, "weights"), (lambda model: rewrite_config(model, rms_norm_eps=0.1), "config.json")],
)
def test_another_model(tmp_path, alter, what):
    _, second = (save_tiny_llama(tmp_path / name, vocab_size=300) for name in "01")
    alter(second)
    with ThreadPoolExecutor() as pool:
        for joining in [pool.submit(join, tmp_path, index) for index in range(2)]:
            with pytest.raises(OnwardError, match=f"differ in their {what}"):
                joining.result()


def test_another_protocol(tmp_path):
    save_tiny_llama(tmp_path / "0", vocab_size=300)
    store = FileStore(str(tmp_path / "ranks"), 2)
    store.set("facts 1", json.dumps({"protocol version": "0.0"}))
    with pytest.raises(OnwardError, match="ranks 1 and 0 differ in their protocol version"):
        join(tmp_path, 0)


def test_a_rank_that_hangs_after_arriving_is_given_up(tmp_path, monkeypatch):
    save_tiny_llama(tmp_path / "0", vocab_size=300)
    store = FileStore(str(tmp_path / "ranks"), 2)
    store.set("facts 1", "{}")
    monkeypatch.setattr(rendezvous, "_PATIENCE", timedelta(milliseconds=10))
    with pytest.raises(RuntimeError, match=r"(?i)timeout"):
        join(tmp_path, 0)


def test_a_draft_model_is_fetched_before_the_ranks_meet(tmp_path, monkeypatch):
    save_tiny_llama(tmp_path / "0", vocab_size=300)
    monkeypatch.setattr(rendezvous, "_open_store", lambda *_: pytest.fail("met first"))
    with pytest.raises(OnwardError, match=r"cannot find model\.safetensors"):
        join(tmp_path, 0, ModelFiles(str(tmp_path)))
