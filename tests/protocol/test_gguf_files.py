"""Finding a GGUF model, and refusing a file that is damaged or cannot be honoured."""

import contextlib
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch
from onward_protocol.hub.gguf import names
from onward_protocol.hub.model_files import ModelFiles, read_json
from tests.gguf_files import write_stub

REPOSITORY = [
    *("README.md", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "m-F16.gguf", "m-BF16.gguf"),
    *("m.q4_0.gguf", "m-Q4_0_4_4.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "m-IQ4_XS-imat.gguf"),
    *("m-Q6_K-imatrix.gguf", "m-BF16.imatrix.gguf", "._m-F16.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("f16", "m-F16.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("IQ4_XS", "m-IQ4_XS-imat.gguf"),
        ("Q6_K", "m-Q6_K-imatrix.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("m-bf16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_finds_its_file(tag, name):
    assert names.choose(REPOSITORY, tag, "a/b") == name


def test_a_folder_of_one_model_or_of_several(tmp_path):
    first = Path(write_stub(tmp_path / "m-Q4_K_M.gguf"))
    (tmp_path / "mmproj-F16.gguf").touch()
    assert ModelFiles(str(tmp_path)).gguf.paths == [first]
    second = Path(write_stub(tmp_path / "m-Q8_0.gguf"))
    assert ModelFiles(f"{tmp_path}:q8_0").gguf.paths == [second]
    with pytest.raises(OnwardError, match="several GGUF models: give one of Q4_K_M, Q8_0"):
        ModelFiles(str(tmp_path))
    with pytest.raises(OnwardError, match="no GGUF model with the tag Q2_K: give one of Q4_K_M"):
        ModelFiles(f"{tmp_path}:Q2_K")
    write_stub(tmp_path / "other-Q8_0.gguf")
    with pytest.raises(OnwardError, match=r"give one of m-Q8_0\.gguf, other-Q8_0\.gguf"):
        ModelFiles(f"{tmp_path}:Q8_0")


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_config_counts_only_with_its_weights(tmp_path, weights):
    (tmp_path / "config.json").write_text("{}")
    assert ModelFiles(str(tmp_path)).gguf is None
    write_stub(tmp_path / "m.gguf")
    assert ModelFiles(str(tmp_path)).gguf
    (tmp_path / weights).touch()
    assert ModelFiles(str(tmp_path)).gguf is None
    with pytest.raises(OnwardError, match="is a file: give its folder"):
        ModelFiles(str(tmp_path / weights))


def test_the_path_of_a_file(tmp_path):
    assert ModelFiles(write_stub(tmp_path / "ggml-model.bin")).gguf
    with pytest.raises(OnwardError, match="takes no tag: leave out :Q4_0"):
        ModelFiles(write_stub(tmp_path / "m-Q8_0.gguf") + ":Q4_0")
    for name in ("typo.gguf", "TYPO.GGUF"):
        with pytest.raises(OnwardError, match="cannot find the file"):
            ModelFiles(str(tmp_path / name))


def test_a_pin_outlasts_a_link_and_a_change_shows(tmp_path):
    target, link = tmp_path / "blob", tmp_path / "model.gguf"
    link.symlink_to(write_stub(target))
    watches = [FileWatch() for _ in range(3)]
    pin, digests = ModelFiles(str(link), watch=watches[0]).pin, watches[0].digests()
    link.unlink()
    link.symlink_to(write_stub(tmp_path / "newer.gguf", {"general.name": "newer"}))
    ModelFiles(str(link), pin=pin, watch=watches[1])
    ModelFiles(str(link), watch=watches[2])
    assert watches[1].digests() == digests != watches[2].digests()
    assert ModelFiles(str(target)).pin == pin


def test_splits(tmp_path):
    first = write_stub(tmp_path / "m.gguf", split_max_tensors=1)
    second, watch = tmp_path / "m-00002-of-00002.gguf", FileWatch()
    model = ModelFiles(str(second), watch=watch).gguf
    assert [tensor.path for tensor in model.tensors.values()] == [Path(first), second]
    assert len(watch.digests()) == 2
    (tmp_path / "current.gguf").symlink_to(first)
    assert ModelFiles(str(tmp_path / "current.gguf")).gguf.paths == model.paths
    with pytest.raises(OnwardError, match="it is split 1 of 2, but its name makes it 1 of 1"):
        ModelFiles(str(shutil.copy(first, tmp_path / "renamed.gguf")))
    write_stub(tmp_path / "o.gguf", tensors={"x": np.ones(1, np.float32)}, split_max_tensors=2)
    (tmp_path / "o-00002-of-00002.gguf").replace(second)
    with pytest.raises(OnwardError, match="do not belong together"):
        ModelFiles(first)
    second.unlink()
    with pytest.raises(OnwardError, match=f"cannot find {second.name}"):
        ModelFiles(first)


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    path = write_stub(tmp_path / "m.gguf", tensors={"odd": np.ones((2, 3, 5), np.float16)})
    ours = ModelFiles(path).gguf.tensors
    assert [(name, t.offset, t.end - t.offset, t.type, t.shape) for name, t in ours.items()] == [
        (t.name, t.data_offset, t.n_bytes, t.tensor_type, t.data.shape)
        for t in gguf.GGUFReader(path).tensors
    ]


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("mamba", {}, "general.architecture = 'mamba' .* runs GGUF files of arcee, bert, "),
        ("llama", {"general.type": "adapter"}, "general.type = 'adapter'"),
        ("llama", {"llama.block_count": None}, "it has no llama.block_count"),
        ("llama", {"llama.block_count": 2**31 - 1}, "llama.block_count = 2147483647"),
        ("llama", {"llama.context_length": "long"}, "context_length = 'long' .* int"),
        ("llama", {"llama.attention.head_count": 0}, "in 0 heads"),
        ("llama", {"llama.attention.head_count_kv": [2, 1]}, "the same in every layer"),
        ("llama", {"llama.attention.causal": False}, "must be causal"),
        ("llama", {"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias = 8.0"),
        ("llama", {"llama.rope.scaling.type": "new"}, "rope.scaling.type = 'new'"),
        ("llama", {"llama.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ("llama", {"prism.hadamard.version": 1}, "hadamard"),
        ("llama", {"tokenizer.ggml.pre": "new"}, "tokenizer.ggml.pre = 'new'"),
        ("llama", {"tokenizer.ggml.model": "rwkv"}, "tokenizer.ggml.model = 'rwkv'"),
        ("gemma3", {"gemma3.final_logit_softcapping": 30.0}, "softcapping"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "turns RoPE off"),
        ("qwen3", {"qwen3.pooling_type": 4}, "no reranker"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, architecture, keys, message):
    with pytest.raises(OnwardError, match=message):
        ModelFiles(write_stub(tmp_path / "m.gguf", keys, architecture=architecture))


def test_a_reranker_without_its_pooler_is_refused(tmp_path):
    keys = {"bert.attention.layer_norm_epsilon": 1e-12}
    path = write_stub(tmp_path / "m.gguf", keys, {"cls.output.weight": np.ones(32, "f")}, "bert")
    with pytest.raises(OnwardError, match="left out this reranker's pooler"):
        ModelFiles(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "of version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "it claims"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**60), "past the end"),
        (b"GGUF" + struct.pack("<IQQQIIQQQ", 3, 0, 1, 0, 9, 8, 2, 2**64 - 1, 0), "past the end"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 9, 1), "unknown type 9"),
    ],
)
def test_a_file_that_lies(tmp_path, content, message):
    (path := tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(OnwardError, match=message):
        ModelFiles(str(path))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = Path(write_stub(tmp_path / "m.gguf"))
    content = path.read_bytes()
    for size in [*range(4, 5000, 23), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(OnwardError, match=r"m\.gguf, which is cut short"):
            ModelFiles(str(path))


def test_damage_gives_an_error_of_ours_or_none(tmp_path):
    keys = {"tokenizer.chat_template": "{{ messages }}", "general.sampling.temp": 0.5}
    path, random, survived = write_stub(tmp_path / "m.gguf", keys), np.random.default_rng(0), 0
    content = np.memmap(path, mode="r+")
    for places in random.integers(
        ModelFiles(path).gguf.tensors["token_embd.weight"].offset, size=(800, 2)
    ):
        before, content[places] = content[places], random.choice([0, 1, 3, 8, 9, 97, 255], 2)
        with contextlib.suppress(OnwardError):
            files = ModelFiles(path)
            for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
                read_json(files.require(f"{name}.json"))
            survived += 1
        content[places] = before
    assert 0 < survived < 800
