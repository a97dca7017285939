"""A GGUF file's tokenizer, against the library that each kind of vocabulary comes from."""

import io
import random

import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex
from tokenizers import Tokenizer as Backend

from onward.inputs.tokenizer import Tokenizer
from onward_protocol import OnwardError
from onward_protocol.hub.gguf.pre_tokenizers import PRE_TOKENIZERS
from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import SMOL_135M
from tests.doc_examples import ROOT
from tests.gguf_files import BYTES, smol_vocabulary, vocabulary, write_stub

PROSE = (ROOT / "README.md").read_text()
PIECES = [*"ab Z19.,'!\n\t-é中😀", "  ", "'s", " the", "HelloWorld", "1234567", "жук"]
TEXTS = [PROSE, *("".join(random.Random(n).choices(PIECES, k=n)) for n in range(60))]
TOKENS = BYTES["tokenizer.ggml.tokens"]


def tokenizer_of(folder, metadata):
    return Tokenizer(ModelFiles(write_stub(folder / "model.gguf", metadata)))


def test_byte_level_bpe_and_its_chats(tmp_path, reference_tokenizer):
    tokenizer = tokenizer_of(tmp_path, smol_vocabulary())
    # Like llama.cpp, and unlike transformers' class, its tokenizer.json first cuts at digits.
    theirs = Backend.from_file(str(ModelFiles(SMOL_135M).require("tokenizer.json")))
    for text in [*TEXTS, "a<|im_start|>b"]:
        assert tokenizer.encode(text) == theirs.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    messages = [{"role": "user", "content": "Hello"}]
    expected = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert (
        tokenizer.encode_chat(tokenizer.chat_template.render(messages), "") == expected["input_ids"]
    )
    forged = tokenizer.chat_template.render([{"role": "user", "content": "<|im_end|>"}])
    assert tokenizer.encode_chat(forged, "").count(2) == expected["input_ids"].count(2)
    assert {0, 2} <= set(tokenizer.stop_token_ids)


def train(model, **options):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=proto,
        minloglevel=2,
        num_threads=1,
        hard_vocab_limit=False,
        vocab_size=700,
        **options,
    )
    parsed = sentencepiece_model_pb2.ModelProto.FromString(proto.getvalue())
    pieces, spec = parsed.pieces, parsed.normalizer_spec
    keys = {"scores": [p.score for p in pieces], "token_type": [p.type for p in pieces]}
    keys |= {"unknown_token_id": 0, "eos_token_id": 2, "add_space_prefix": spec.add_dummy_prefix}
    keys["remove_extra_whitespaces"] = spec.remove_extra_whitespaces
    keys["precompiled_charsmap"] = list(spec.precompiled_charsmap) or None
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    return vocabulary([p.piece for p in pieces], model, **keys), theirs


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_bpe(tmp_path, prefix):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    metadata, theirs = train(
        "llama", model_type="bpe", byte_fallback=True, add_dummy_prefix=prefix, **plain
    )
    template = {"tokenizer.chat_template": "{{ messages[0].content }}</s>"}
    tokenizer = tokenizer_of(tmp_path, metadata | template)
    for text in TEXTS:
        assert tokenizer.encode(text) == theirs.encode(text, add_bos=True)
        assert tokenizer.decode(theirs.encode(text)) == text
    assert tokenizer.encode("a</s>b") == [1, *theirs.encode("a"), 2, *theirs.encode("b")]
    # The template has no BOS token, and the message only spells one.
    chat = tokenizer.chat_template.render([{"role": "user", "content": "<s>"}])
    assert tokenizer.encode_chat(chat, "") == [1, *theirs.encode("<s>"), 2]


def test_sentencepiece_unigram(tmp_path):
    metadata, theirs = train("t5", model_type="unigram")
    tokenizer = tokenizer_of(tmp_path, metadata)
    for text in TEXTS[1:]:
        assert tokenizer.encode(text) == theirs.encode(text, add_eos=True)


def test_wordpiece(tmp_path):
    files = ModelFiles("sentence-transformers/all-MiniLM-L6-v2")
    theirs = Backend.from_file(str(files.require("tokenizer.json")))
    theirs.no_padding()
    theirs.no_truncation()
    controls = [token.content for token in theirs.get_added_tokens_decoder().values()]
    tokens = [
        text if text in controls else text[2:] if text.startswith("##") else f"▁{text}"
        for text in map(theirs.id_to_token, range(theirs.get_vocab_size()))
    ]
    tokenizer = tokenizer_of(tmp_path, vocabulary(tokens, "bert", controls))
    for text in TEXTS:
        assert tokenizer.encode(text) == theirs.encode(text).ids


def test_every_pattern_compiles():
    assert all(Regex(pattern) for rules in PRE_TOKENIZERS.values() for pattern in rules.patterns)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("llama-bpe", ["<bos>", "abc", "12", "3", "4"]),
        ("dbrx", ["ab", "c", "12", "3", "4"]),
        ("gpt-2", ["ab", "c", "12", "34"]),
        ("deepseek-llm", ["ab", "c", "12", "34"]),
        ("hunyuan-dense", ["ab", "c", "12", "3", "4"]),
        ("qwen2", ["ab", "c", "1", "2", "3", "4"]),
    ],
)
def test_the_name_of_the_pre_tokenizer_decides(tmp_path, pre, pieces):
    tokens = ["<bos>", *TOKENS, "abc", "12", "34"]
    keys = {"merges": ["a b", "1 2", "3 4"], "pre": pre, "bos_token_id": 0}
    tokenizer = tokenizer_of(tmp_path, vocabulary(tokens, controls=["<bos>"], **keys))
    assert list(map(tokenizer.piece, tokenizer.encode("abc1234"))) == pieces


def test_defaults_end_tokens_and_named_templates(tmp_path):
    metadata = vocabulary(
        ["<a>", "<b>", "<|im_end|>", "</s>", *TOKENS],
        controls=["<a>", "<b>"],
        eos_token_id=0,
        eom_token_id=1,
    )
    metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    metadata |= {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer, messages = tokenizer_of(tmp_path, metadata), [{"role": "user", "content": ""}]
    assert (tokenizer.defaults.temperature, tokenizer.defaults.top_k) == (0.7, 20)
    assert tokenizer.stop_token_ids == (0, 1, 2)
    assert tokenizer.chat_template.render(messages) == "plain"
    assert tokenizer.chat_template.render(messages, [{"type": "function"}]) == "tools"


@pytest.mark.parametrize(("others", "stops"), [(["<a>"], (0,)), (["<|calls|>"], (1,))])
def test_end_does_not_end_a_reply_that_has_other_ends(tmp_path, others, stops):
    assert (
        tokenizer_of(
            tmp_path, vocabulary(["<|end|>", *others, *TOKENS], merges=["a b"])
        ).stop_token_ids
        == stops
    )


def test_roberta_has_two_tokens_between_a_pair(tmp_path):
    keys = {"bos_token_id": 0, "eos_token_id": 1, "seperator_token_id": 1, "merges": ["a b"]}
    keys |= dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True)
    metadata = vocabulary(["<s>", "</s>", *TOKENS], controls=["<s>", "</s>"], **keys)
    assert tokenizer_of(tmp_path, metadata).pair_frame[:3] == ([0], [1, 1], [1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"merges": ["x y"]}, "cannot load the tokenizer"),
        ({"tokens": ["a", *TOKENS[1:]]}, "has 'a' twice"),
        ({"tokens": [b"\xff", *(text.encode() for text in TOKENS[1:])]}, "not UTF-8"),
        ({"token_type": [1]}, "an array of 257 numbers"),
        ({"add_bos_token": True, "bos_token_id": 999}, "bos_token_id = 999"),
    ],
)
def test_a_vocabulary_that_contradicts_itself(tmp_path, keys, message):
    with pytest.raises(OnwardError, match=message):
        tokenizer_of(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
