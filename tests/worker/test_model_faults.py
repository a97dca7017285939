"""A model that cannot be served is refused in one sentence, before any weight is read."""

import json
import shutil
from pathlib import Path

import huggingface_hub as hub
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import zeros

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.loader.tokenizer_check import check_tokenizer
from onward_worker.tasks.diffusion.components import Components
from onward_worker.tasks.loading import load_runner
from onward_worker.weights.checkpoint import Checkpoint
from tests.checkpoints import TINY_LLAMA, rewrite_config, save_tiny, save_tiny_llama
from tests.pipelines import save_pixart
from tests.sentence_files import add_modules

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
ADAPTER = json.dumps({"peft_type": "LORA", "r": 8, "base_model_name_or_path": "some/base"})
INDEX, LAST = "model.safetensors.index.json", "model-00003-of-00003.safetensors"
SIZE = TINY_LLAMA["vocab_size"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("sharded"), max_shard_size="1MB")


@pytest.fixture
def model(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "model"))


@pytest.fixture(autouse=True)
def _no_weights(monkeypatch):
    for kind, name in ((Checkpoint, "read"), (Components, "_read")):
        monkeypatch.setattr(kind, name, lambda *_: pytest.fail("weights were read"))


def refusal(model, **options):
    with pytest.raises(OnwardError) as caught:
        load_runner(WorkerConfig(str(model), "", checks_tokenizer=True, device="cpu", **options))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", INDEX, LAST, "model.safetensors", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "added_tokens.json"),
    ],
)
def test_a_git_lfs_pointer(model, name):
    (model / name).write_text(POINTER)
    assert refusal(model).startswith(f"{model / name} is a Git LFS pointer")


def test_a_pointer_for_a_catalogue(model):
    (items := model / "items.csv").write_text(POINTER)
    assert "is a Git LFS pointer" in refusal(model, catalogue=str(items))


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ("", "not valid JSON"),
        ('{"weight_map": {"a": "model-0', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "does not hold a JSON object"),
        ('{"metadata": {}}', "needs a weight_map"),
        ('{"weight_map": null}', "needs a weight_map"),
        ('{"weight_map": ["a.safetensors"]}', "needs a weight_map"),
        ('{"weight_map": {"a": ["a.safetensors"]}}', "must name safetensors files"),
        ('{"weight_map": {"a": "a.bin"}}', "must name safetensors files"),
        ('{"weight_map": {"a": "a.safetensors"}}', "cannot find a.safetensors"),
        (json.dumps({"weight_map": {"a": LAST}}), "leaves out the shard model-00001"),
    ],
    ids=range(11),
)
def test_a_malformed_index(model, index, cause):
    (model / INDEX).write_text(index)
    assert cause in refusal(model)


@pytest.mark.parametrize(
    ("tensor", "is_needed"),
    [
        ("model.layers.1.mlp.up_proj.weight", True),
        ("model.layers.2.eh_proj.weight", False),
        ("mtp.layers.0.input_layernorm.weight", False),
        ("model.visual.blocks.0.norm1.weight", False),
        ("model.norm.weight", False),  # The index gives another file for it.
        (None, False),
    ],
)
def test_an_index_may_leave_out_a_shard_that_is_not_needed(model, tensor, is_needed):
    index = json.loads((model / INDEX).read_text())
    del index["weight_map"]["model.layers.1.mlp.up_proj.weight"]
    (model / INDEX).write_text(json.dumps(index))
    for name in ("consolidated", "model-00001-of-00002", spare := "model-00000-of-00003"):
        (model / f"{name}.safetensors").write_text(POINTER)
    if tensor:
        save_file({tensor: zeros(1)}, model / f"{spare}.safetensors")
    if is_needed:
        assert f"leaves out the shard {spare}" in refusal(model)
    else:
        assert len(ModelFiles(str(model)).shards()) == 3


@given(
    st.recursive(
        st.none() | st.integers() | st.text().map(lambda text: 99 * text + ".safetensors"),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=4,
    )
)
def test_any_weight_map_is_a_plain_error(tmp_path_factory, places):
    (folder := tmp_path_factory.getbasetemp() / "index").mkdir(exist_ok=True)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(OnwardError):
        ModelFiles(str(folder)).shards()


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_shard_that_is_cut_short(original, model, kept):
    (model / LAST).write_bytes((model / LAST).read_bytes()[:kept])
    for message in (refusal(model), refusal(original, draft_model=str(model))):
        assert f"{model / LAST}, which is cut short" in message


def test_the_last_part_of_an_embedder_or_a_pipeline(model, tmp_path):
    dense = ("Dense", {"in_features": 64, "out_features": 8})
    add_modules(model, ("Pooling", {"pooling_mode": "mean"}), dense)
    pipeline = save_pixart(tmp_path / "pipeline")
    (model / "2_Dense/model.safetensors").write_text(POINTER)
    (pipeline / "transformer/diffusion_pytorch_model.safetensors").write_text(POINTER)
    assert "Git LFS pointer" in refusal(model)
    assert "Git LFS pointer" in refusal(pipeline)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": None}, "must name the model's class"),
        ({"architectures": 5}, "must name the model's class"),
        ({"architectures": "LlamaForCausalLM"}, "must name the model's class"),
        ({"architectures": ["NewForCausalLM"]}, "NewForCausalLM, is not supported"),
        ({"architectures": ["GPT2LMHeadModel"], "n_embd": None}, "in the config.json of"),
        ({"hidden_size": "large"}, "hidden_size = large"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type = dynamic"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "is bitsandbytes, and onward"),
        ({"vocab_size": 1000}, f"has {SIZE} tokens, but the model has only 1000 embeddings"),
    ],
)
def test_a_config_is_refused_before_the_weights_are_looked_for(model, changes, cause):
    rewrite_config(model, **changes)
    (model / INDEX).unlink()
    assert cause in refusal(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot find tokenizer.json"), ("{", "Invalid JSON"), ("{}", "model: Field required")],
)
def test_a_tokenizer_is_refused_before_the_weights_are_looked_for(model, content, cause):
    for name in (INDEX, "tokenizer.json"):
        (model / name).unlink()
    if content:
        (model / "tokenizer.json").write_text(content)
    assert cause in refusal(model)


def test_only_a_few_unused_control_tokens_may_lie_past_the_embeddings(original, model):
    def check(*added, **changes):
        tokenizer = transformers.AutoTokenizer.from_pretrained(original)
        tokenizer.add_tokens(list(added))
        for name, value in changes.items():
            setattr(tokenizer, name, value)
        tokenizer.save_pretrained(model)
        check_tokenizer(ModelFiles(str(model)), SIZE, needed=True)

    check("<image_soft_token>", "[PAD]", "<unk>", pad_token="[PAD]", unk_token="<unk>")
    for added, changes in [
        (["onwardly"], {}),
        ([f"<extra_{n}>" for n in range(100)], {}),
        (["<end>"], {"eos_token": "<end>"}),
        (["<turn>"], {"chat_template": "<turn>{{ messages[0].content }}"}),
    ]:
        with pytest.raises(OnwardError, match=f"has {SIZE + len(added)} tokens"):
            check(*added, **changes)


def test_tokens_that_only_the_older_file_adds_count(model):
    settings = json.loads((path := model / "tokenizer_config.json").read_text())
    settings.pop("added_tokens_decoder", None)
    path.write_text(json.dumps(settings))
    (model / "added_tokens.json").write_text(json.dumps({"onwardly": SIZE}))
    assert len(transformers.AutoTokenizer.from_pretrained(model)) == SIZE + 1
    assert f"has {SIZE + 1} tokens" in refusal(model)


def test_an_adapter_is_refused_for_every_task(original, model, tmp_path):
    encoder = Path(save_tiny(tmp_path / "encoder", transformers.BertModel))
    pipeline, alone, lora = save_pixart(tmp_path / "pipeline"), tmp_path / "a", tmp_path / "b"
    for folder in (model, encoder, pipeline / "text_encoder", alone):
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(ADAPTER)
    lora.mkdir()
    save_file({"a": zeros(1)}, lora / "pytorch_lora_weights.safetensors")
    messages = [refusal(folder) for folder in (model, encoder, pipeline, alone, lora)]
    messages += [refusal(model, catalogue="items"), refusal(original, draft_model=str(model))]
    assert all("has an adapter" in message for message in messages)


@pytest.mark.parametrize("names", [[], ["config.json"]])
def test_an_adapter_on_the_hub(model, tmp_path, monkeypatch, names):
    (snapshot := tmp_path / "models--some--lora/snapshots" / (commit := "a" * 40)).mkdir(
        parents=True
    )
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(commit)
    (snapshot / "adapter_config.json").write_text(ADAPTER)
    for name in names:
        shutil.copy(model / name, snapshot)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert "model some/lora has an adapter" in refusal("some/lora")
