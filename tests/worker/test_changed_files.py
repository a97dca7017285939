"""What a worker has loaded does not change with its files, and it can say what that is."""

import gc
import os
import shutil
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import psutil
import pytest
import torch
import transformers

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import first_difference
from onward_protocol.parallel import Rank
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.tasks.loading import load_runner
from tests.checkpoints import flip_one_bit, save_tiny, save_tiny_llama
from tests.image_models import save_tiny_qwen, save_tiny_smolvlm
from tests.pipelines import save_flux, save_pixart
from tests.sentence_files import add_modules
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.moe import save_moe


def load(model, **options):
    with torch.inference_mode():
        options = {"device": "cpu", "max_model_len": 64, "draft_length": 0} | options
        return load_runner(WorkerConfig(str(model), "", **options))


def llama(folder, **options):
    return save_tiny_llama(folder, vocab_size=300, **options)


def other(name):
    kind = getattr(transformers, name)
    return lambda folder, **options: save_tiny(folder, kind, vocab_size=300, **options)


def test_every_file_that_was_read_counts_and_no_other(tmp_path):
    model, draft = Path(llama(tmp_path / "model")), Path(llama(tmp_path / "draft"))
    options = {"draft_model": str(draft), "draft_length": 2}
    first = load(model, **options).limits.files
    shutil.copy(shutil.move(model / "model.safetensors", tmp_path), model)
    (model / "trainer_state.json").write_text("{}")
    assert load(model, **options).limits.files == first
    for folder, role in ((model, "model"), (draft, "draft model")):
        flip_one_bit(folder / "model.safetensors")
        difference = first_difference(first, load(model, **options).limits.files)
        assert difference == f"model.safetensors of the {role}"


def test_the_files_of_other_tasks_count(tmp_path):
    def names(model, **options):
        return {
            file.name.removesuffix(" of the model") for file in load(model, **options).limits.files
        }

    (items := tmp_path / "items.csv").write_text("id,tokens\na,5 6")
    model = llama(tmp_path / "model")
    assert "the catalogue" in names(model, catalogue=str(items))
    add_modules(model, ("Pooling", {"pooling_mode": "mean"}))
    assert names(model) >= {"modules.json", "1_Pooling/config.json", "model.safetensors"}
    pipeline = save_flux(tmp_path / "flux")
    saved = {str(path.relative_to(pipeline)) for path in pipeline.rglob("*") if path.is_file()}
    assert names(pipeline) == saved


def test_a_change_while_loading_is_refused(tmp_path, monkeypatch):
    def build_and_change(*arguments, **options):
        model = build(*arguments, **options)
        flip_one_bit(tmp_path / "model.safetensors")
        return model

    build = ModelLoader.build
    monkeypatch.setattr(ModelLoader, "build", build_and_change)
    with pytest.raises(OnwardError, match=r"model\.safetensors of the model changed while it was"):
        load(llama(tmp_path))


def test_a_successor_follows_no_link_that_has_moved(tmp_path):
    old, new, link = (
        llama(tmp_path / "old"),
        llama(tmp_path / "new", rms_norm_eps=0.1),
        tmp_path / "l",
    )
    link.symlink_to(old)
    first = load(link).limits
    link.unlink()
    link.symlink_to(new)
    assert load(link, pins=first.pins).limits.files == first.files
    shutil.rmtree(new)
    shutil.move(old, new)
    assert load(link, pins=first.pins).limits.files == first.files


def test_a_successor_follows_no_branch_that_has_moved(tmp_path, monkeypatch):
    def publish(commit, **options):
        llama(tmp_path / "models--some--model/snapshots" / commit, **options)
        (refs := tmp_path / "models--some--model/refs").mkdir(exist_ok=True)
        (refs / "main").write_text(commit)

    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    options = {"draft_model": "some/model", "draft_length": 2}
    publish("a" * 40)
    first = load("some/model", **options).limits
    publish("b" * 40, rms_norm_eps=0.1)
    assert load("some/model", **options).limits.files != first.files
    assert load("some/model", pins=first.pins, **options).limits.files == first.files


SAVERS = {
    "llama": llama,
    "gpt2": other("GPT2LMHeadModel"),
    "bert": other("BertModel"),
    "fallback": other("GPTNeoXForCausalLM"),
    "experts": lambda folder, **options: save_moe(folder, "Glm4Moe", vocab_size=300, **options),
    "stacks": lambda folder, **options: save_moe(folder, "GraniteMoe", vocab_size=300, **options),
    "hybrid": lambda folder, **options: save_tiny_hybrid(folder, **options),
    "smolvlm": lambda folder, **_: save_tiny_smolvlm(folder),
    "qwen_vl": lambda folder, **_: save_tiny_qwen(folder),
    "pixart": lambda folder, **_: save_pixart(folder),
}


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_no_tensor_still_maps_its_file(tmp_path, kind, dtype):
    """It would change when the file is overwritten. Stored as float32, none has to be converted."""
    SAVERS[kind](tmp_path, dtype=torch.float32)
    gc.collect()
    runner = load(tmp_path, dtype=dtype)
    gc.collect()
    regions = [
        range(*(int(end, 16) for end in region.addr.split("-")))
        for region in psutil.Process().memory_maps(grouped=False)
        if region.path.startswith(str(tmp_path))
    ]
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    addresses = {
        t.data_ptr(): t.shape for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter)
    }
    assert runner.limits.files
    assert any(each is runner for each in gc.get_objects()), "frozen tensors would go unseen"
    assert not [shape for at, shape in addresses.items() if any(at in r for r in regions)]


def test_experts_are_not_read_again_from_other_weights(tmp_path):
    rank = Rank(expert_parallel=True, balances_experts=True)
    runner = load(save_moe(tmp_path, "GraniteMoe", vocab_size=300), rank=rank)
    layer, placement = runner.step.model.expert_layers[0], np.array([1, 0, 2, 3, 4, 5], np.int32)
    os.utime(weights := tmp_path / "model.safetensors", (0, 0))
    layer.preload(placement)
    flip_one_bit(weights)
    with pytest.raises(OnwardError, match="has changed since it was loaded"):
        layer.preload(placement)
