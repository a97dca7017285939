"""The tokenizer is the one that AutoTokenizer chooses, or is refused in one sentence."""

import functools
import json
import subprocess
import sys

import pytest
from tokenizers import Regex, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from onward.inputs.tokenizer import Tokenizer
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from tests.server.test_text import copy_without_weights, edit, save_sentencepiece

GRANITE_4 = "ibm-granite/granite-4.0-350m"
TEXTS = [
    "Order 2023 costs 1234567.89",
    " def the(x):\n\t\treturn x**2  # I'LL see\r\n\n",
    "नमस्ते दुनिया สวัสดีครับ 你好 مَرْحَبًا e\u0301 😀",
    "the cat</s>the  sat ",
]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return copy_without_weights(tiny_model, tmp_path)


@functools.cache
def with_few_merges(definition):
    """Loading all 49,000 would be most of each test's time."""
    model = (fields := json.loads(definition))["model"]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < 3000}
    model["merges"] = [m for m in model["merges"] if "".join(m).replace(" ", "") in model["vocab"]]
    return json.dumps(fields)


def give_rules_of_its_own(folder):
    """No class has them, so the tokens show whether tokenizer.json was followed."""
    backend = Backend.from_str(with_few_merges((folder / "tokenizer.json").read_text()))
    pairs = pre_tokenizers.Split(Regex(".."), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pairs, backend.pre_tokenizer])
    backend.save(str(folder / "tokenizer.json"))


def assert_same_tokens(files, reference):
    ours = Tokenizer(files)
    assert list(map(ours.encode, TEXTS)) == list(map(reference.encode, TEXTS))


@pytest.mark.parametrize(
    "model",
    [
        GRANITE_4,
        "allenai/OLMo-2-0425-1B-Instruct",
        "ibm-granite/granite-embedding-small-english-r2",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
def test_real_tokenizers(model):
    files = ModelFiles(model)
    Tokenizer(files)  # It fetches the files.
    assert_same_tokens(files, AutoTokenizer.from_pretrained(files.folder))


@pytest.mark.parametrize("named", [None, "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
@pytest.mark.parametrize(
    "model_type",
    ["llama", "gpt2", "granite", "olmo2", "phi3", "qwen2", "qwen3_5", "glm4_moe", "unknown"],
)
def test_byte_level_tokenizers_under_any_name(folder, model_type, named):
    give_rules_of_its_own(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    edit(folder / "tokenizer_config.json", tokenizer_class=named)
    assert_same_tokens(ModelFiles(str(folder)), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
def test_sentencepiece_tokenizers(folder, model_type):
    save_sentencepiece(folder, normalized=False)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_tokens(ModelFiles(str(folder)), AutoTokenizer.from_pretrained(folder))


def test_a_model_that_transformers_knows_by_name_follows_its_file(folder):
    give_rules_of_its_own(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    files, backend = ModelFiles(str(folder)), Backend.from_file(str(folder / "tokenizer.json"))
    assert Tokenizer(files).encode(TEXTS[1]) != backend.encode(TEXTS[1]).ids
    files.name = "deepseek-ai/deepseek-coder-1.3b-base"
    assert Tokenizer(files).encode(TEXTS[1]) == backend.encode(TEXTS[1]).ids


def test_a_tokenizer_with_code_of_its_own_is_read_from_its_file(folder, reference_tokenizer):
    own_code = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    edit(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=own_code)
    assert_same_tokens(ModelFiles(str(folder)), reference_tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "torch_is_usable"), [("", True), ("auto_tokenizer.shut_out_torch()", False)]
)
def test_torch_is_not_imported_and_a_host_program_may_still_use_it(setup, torch_is_usable):
    program = f"""
import sys
from onward.inputs import auto_tokenizer, tokenizer
from onward_protocol.hub.model_files import ModelFiles
{setup}
tokens = tokenizer.Tokenizer(ModelFiles({GRANITE_4!r})).encode("2023")
import transformers
print(tokens, sys.modules.get("torch"), transformers.is_torch_available())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"[2366, 18] None {torch_is_usable}\n", "")


def test_a_file_that_is_missing_or_unreadable_is_named(folder):
    path = folder / "tokenizer.json"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(OnwardError, match=r"^[^\n]*tokenizer\.json[^\n]*$"):
        Tokenizer(ModelFiles(str(folder)))
    path.unlink()
    with pytest.raises(OnwardError, match=r"cannot find tokenizer\.json"):
        Tokenizer(ModelFiles(str(folder)))
