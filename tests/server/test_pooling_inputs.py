"""Texts are framed, paired and cut exactly as the tokenizers library does it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from onward import RequestError
from onward.endpoints.pooling import MAX_TOKENS, PoolingInputs
from onward.generation.served_model import ServedModel
from onward.inputs.tokenizer import Tokenizer
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import Pooling

WORDS = ["[UNK]", "<s>", "</s>", "a", "b"]
START, END = ("<s>", 1), ("</s>", 2)
PROCESSORS = [
    None,
    processors.ByteLevel(),
    processors.BertProcessing(END, START),
    processors.RobertaProcessing(END, START),
    processors.TemplateProcessing("$A </s>", "$A </s> <s>:1 $B:1 </s>:1", [START, END]),
    processors.TemplateProcessing("$A", "$A </s> $B:1", [END]),
]
texts = st.lists(st.sampled_from("abc"), min_size=1, max_size=16).map(" ".join)


@pytest.fixture(scope="module", params=PROCESSORS, ids=lambda processor: type(processor).__name__)
def pair(request, tmp_path_factory):
    """The library's tokenizer, and a model of eight tokens that uses its file."""
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.post_processor = request.param
    library.add_special_tokens(WORDS[1:3])
    folder = tmp_path_factory.mktemp("tokenizer")
    library.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    limits = SimpleNamespace(pooling=Pooling(1, 8), max_model_len=8, vocab_size=len(WORDS))
    engine = SimpleNamespace(limits=lambda: limits, metrics=None)
    return library, ServedModel("a", engine, Tokenizer(ModelFiles(str(folder))))


@given(texts, texts, st.integers(6, 8))
def test_tokens_and_types_equal_the_library_s(pair, query, document, length):
    library, model = pair
    library.enable_truncation(length)
    [single] = PoolingInputs(model, length).singles([query * 40], "input")
    assert single.prompt.tolist() == library.encode(query * 40).ids
    [submit], expected = (
        PoolingInputs(model, length).pairs(query, [document]),
        library.encode(query, document),
    )
    assert submit.prompt.tolist() == expected.ids
    assert submit.second_text == (expected.type_ids.index(1) if 1 in expected.type_ids else 0)


@given(texts, st.integers(3, 8))
def test_token_ids_need_their_frame_or_a_word_about_it(pair, text, length):
    library, model = pair

    def tokens(given, add_special_tokens):
        [submit] = PoolingInputs(model, length).singles([given], "input", None, add_special_tokens)
        return submit.prompt.tolist()

    library.no_truncation()
    framed, bare = (library.encode(text, add_special_tokens=add).ids for add in (True, False))
    library.enable_truncation(length)
    assert tokens(bare, True) == tokens(framed, True) == library.encode(text).ids
    assert tokens(bare, False) == bare[:length]
    if framed != bare:
        assert tokens(framed, None) == library.encode(text).ids
    for foreign in (bare, [*framed, 100_257], [1, *bare]):
        with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
            tokens(foreign, None)


def test_lower_case_makes_no_control_token(pair):
    model, pooling = pair[1], Pooling(1, 8)
    pooling = replace(pooling, text=replace(pooling.text, lower_case=True))
    limits = SimpleNamespace(pooling=pooling, max_model_len=8)
    model = SimpleNamespace(
        engine=SimpleNamespace(limits=lambda: limits), tokenizer=model.tokenizer
    )
    [submit], frame = PoolingInputs(model, None).pairs("A", ["B</S>"]), model.tokenizer.pair_frame
    assert submit.prompt.tolist() == frame.around([3], [0] if frame.size else [4, 2])


def test_an_empty_document_starts_within_its_pair(pair):
    [submit] = PoolingInputs(pair[1], None).pairs("a", [""])
    assert submit.second_text < len(submit.prompt)


def test_a_long_text_of_few_tokens_is_refused(pair):
    assert PoolingInputs(pair[1], None).singles(["a" * 65536], "input")
    with pytest.raises(RequestError, match="65537 characters"):
        PoolingInputs(pair[1], 8).singles(["a" * 65537], "input")


def test_a_long_query_cannot_multiply_past_the_limit(pair):
    model = pair[1]
    roomy = SimpleNamespace(pooling=Pooling(1, 8), max_model_len=MAX_TOKENS)
    model = SimpleNamespace(engine=SimpleNamespace(limits=lambda: roomy), tokenizer=model.tokenizer)
    with pytest.raises(RequestError, match="tokens in all"):
        PoolingInputs(model, None).pairs("a " * 2000, ["b"] * 2000)
