"""Weights in pytorch_model.bin."""

import io
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from onward_protocol import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.weights.readers.tensor_files import read_tensor_files
from tests.checkpoints import save_tiny_llama
from tests.worker.agreement import EXACT_ON_CPU, assert_agrees, expected_logits

NAME = "pytorch_model.bin"
TENSORS = {"a": torch.arange(300.0).view(10, 30).t(), "b": torch.nn.Parameter(torch.ones(3))}


def pickled(content, form="archive"):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=form != "old")
    if form == "compressed":
        with (
            zipfile.ZipFile(file) as plain,
            zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for name in plain.namelist():
                archive.writestr(name, plain.read(name))
    return file.getvalue()


def read(folder, content):
    (folder / NAME).write_bytes(content)
    return {name: own.load() for name, own in read_tensor_files([folder / NAME]).items()}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_model_agrees_with_its_safetensors(tmp_path, shards):
    expected = expected_logits(save_tiny_llama(tmp_path, vocab_size=300))
    tensors = load_file(safe := tmp_path / "model.safetensors")
    names = [NAME] if shards == 1 else [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    places = {name: names[index % shards] for index, name in enumerate(tensors)}
    for file in names:
        torch.save({n: own for n, own in tensors.items() if places[n] == file}, tmp_path / file)
    if shards > 1:
        (tmp_path / f"{NAME}.index.json").write_text(json.dumps({"weight_map": places}))
    assert ModelFiles(str(tmp_path)).shards() == [safe]
    safe.unlink()
    assert_agrees(tmp_path, expected, EXACT_ON_CPU)


@pytest.mark.parametrize("form", ["archive", "old", "compressed"])
def test_each_form_of_file_whole_and_cut_short(tmp_path, form):
    content = pickled(TENSORS, form)
    torch.testing.assert_close(read(tmp_path, content), TENSORS, rtol=0, atol=0)
    for kept in (0, 3, 200, len(content) // 2, -1):
        with pytest.raises(OnwardError, match=f"{NAME}, which is (cut short or )?damaged"):
            read(tmp_path, content[:kept])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_only_named_tensors_are_taken_and_no_code_runs(tmp_path):
    others = (
        Touch(tmp_path / "ran"),
        3,
        TENSORS,
        torch.eye(2).to_sparse(),
        torch.ones(1).to("meta"),
    )
    for content in [*({"a": other} for other in others), [torch.ones(1)], {1: torch.ones(1)}]:
        with pytest.raises(OnwardError, match="holds more than named tensors"):
            read(tmp_path, pickled(content))
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@given(st.sampled_from(["archive", "old"]), st.integers(0, 3000), st.binary(min_size=1, max_size=3))
def test_any_damage_loads_or_gets_a_plain_error(tmp_path_factory, form, place, noise):
    (folder := tmp_path_factory.getbasetemp() / "any-pickle").mkdir(exist_ok=True)
    content = pickled(TENSORS, form)
    with suppress(OnwardError):
        tensors = read(folder, content[:place] + noise + content[place + len(noise) :])
        assert all(type(tensor) is torch.Tensor for tensor in tensors.values())
