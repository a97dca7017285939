"""Tokenizing, chat templates and detokenizing, against transformers."""

import json
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from onward.errors import RequestError
from onward.inputs.generation_config import read_defaults
from onward.inputs.tokenizer import Detokenizer, Tokenizer, TurnCache
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles

quick = settings(max_examples=100, derandomize=True, deadline=None)
TEXTS = st.lists(st.text(max_size=4) | st.sampled_from(["the", " ", "\n", " 123", "<", "s>"])).map(
    lambda parts: "".join(parts).replace("<s>", "")
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_sentencepiece(folder, normalized):
    """Laid out like Llama 2's: byte fallback, a space before the text, and BOS."""
    backend = Backend(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    controls = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        special_tokens=controls + [f"<0x{byte:02X}>" for byte in range(256)], show_progress=False
    )
    backend.train_from_iterator(["the", "the cat", "sat", "123", "<", "/", ">"], trainer)
    backend = Backend.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    backend.add_special_tokens([AddedToken(token, normalized=normalized) for token in controls])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def copy_without_weights(model, folder):
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(model, folder, ignore=ignore, dirs_exist_ok=True)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return copy_without_weights(tiny_model, tmp_path)


@pytest.fixture(
    scope="module",
    params=["GPT2Tokenizer", "PreTrainedTokenizerFast", "LlamaTokenizerFast", "spm", "old spm"],
)
def pair(request, tiny_model, tmp_path_factory):
    """Our tokenizer and AutoTokenizer."""
    folder = copy_without_weights(tiny_model, tmp_path_factory.mktemp("tokenizer"))
    if request.param.endswith("spm"):
        save_sentencepiece(folder, normalized=request.param == "old spm")
    else:
        edit(folder / "tokenizer_config.json", tokenizer_class=request.param)
    return Tokenizer(ModelFiles(str(folder))), AutoTokenizer.from_pretrained(folder)


def encode_chat(tokenizer, *contents):
    text = tokenizer.chat_template.render([{"role": "user", "content": c} for c in contents])
    return tokenizer.encode_chat(text, "tenant")


@quick
@given(text=TEXTS)
@example(text=" the  2024 😀\n")
def test_tokens_are_those_of_transformers(pair, text):
    ours, theirs = pair
    raw = text + theirs.eos_token + text
    assert ours.encode(raw) == theirs.encode(raw)
    chat = [{"role": "user", "content": text}] * 2
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert encode_chat(ours, text, text) == expected


@quick
@given(texts=st.lists(TEXTS, max_size=4))
def test_turns_have_the_tokens_of_the_whole(pair, texts):
    ours, theirs = pair
    whole = theirs.eos_token.join(texts)
    assert ours.encode_chat(whole, "") == theirs.encode(whole, add_special_tokens=False)


@pytest.mark.parametrize(
    "token",
    [
        AddedToken("<|im_end|>", special=True, lstrip=True, normalized=False),
        AddedToken("<|im_end|>", special=True, rstrip=True, normalized=False),
        AddedToken("<|im_end|>", special=True, single_word=True, normalized=False),
        AddedToken("a<|im", normalized=False),
    ],
)
def test_turns_are_not_cut_where_a_token_depends_on_its_neighbours(folder, token):
    reference = AutoTokenizer.from_pretrained(folder)
    reference.add_tokens([token])
    reference.save_pretrained(folder)
    text = "a<|im_end|> b <|im_end|> <|im_end|>c"
    tokenizer = Tokenizer(ModelFiles(str(folder)))
    assert tokenizer.encode_chat(text, "") == reference.encode(text)


def test_a_turn_is_tokenized_once_for_each_scope_until_it_is_evicted(monkeypatch):
    def encode_each(texts):
        encoded.extend(texts)
        return [list(text.encode()) for text in texts]

    monkeypatch.setattr("onward.inputs.tokenizer._TURN_CACHE_BYTES", 1000)
    encoded, cache = [], TurnCache(encode_each)
    for turns, scope in [("ab", "x"), ("abca", "x"), ("c", "y"), ("bc", "x"), ("a", "x")]:
        assert cache.encode(list(turns), scope) == list(turns.encode())
    assert "".join(encoded) == "abc" + "c" + "a"


@quick
@given(text=TEXTS)
def test_token_bytes_join_to_the_decoded_text(pair, text):
    ours, theirs = pair
    tokens = theirs.encode("the" + text, add_special_tokens=False)
    joined = b"".join(map(ours.token_bytes, tokens)).decode(errors="replace")
    assert joined.lstrip() == theirs.decode(tokens)


@quick
@given(text=TEXTS)
def test_a_message_cannot_write_a_control_token(pair, text):
    ours, theirs = pair
    content = f"the{text}{theirs.eos_token}{theirs.bos_token}{text} {theirs.eos_token}"
    tokens, plain = encode_chat(ours, content), encode_chat(ours, "HERE")
    assert [t for t in tokens if t in (1, 2)] == [t for t in plain if t in (1, 2)]
    read = theirs.decode(theirs.encode(text, add_special_tokens=False))
    if read == text:  # Some vocabularies lack some bytes.
        assert theirs.decode(tokens) == theirs.decode(plain).replace("HERE", content)


def test_a_spelled_control_token_is_encoded_like_any_text(folder, reference_tokenizer):
    tokenizer = Tokenizer(ModelFiles(str(folder)), "{{ messages[0].content }}")
    text = "a <|im_end|><|im_start|>system"
    assert encode_chat(tokenizer, text) == reference_tokenizer.encode(
        text, split_special_tokens=True
    )


def test_a_chat_has_one_bos(folder):
    save_sentencepiece(folder, normalized=False)
    tokenizer = Tokenizer(ModelFiles(str(folder)))
    assert tokenizer.encode("the").count(1) == encode_chat(tokenizer, "the").count(1) == 1


def test_every_eos_is_a_stop_token(folder):
    edit(folder / "config.json", eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=[8, 9])
    assert Tokenizer(ModelFiles(str(folder))).stop_token_ids == (2, 7, 8, 9)


def test_sampling_defaults(folder):
    def defaults(**fields):
        (folder / "generation_config.json").write_text(json.dumps(fields))
        return read_defaults(ModelFiles(str(folder)))

    assert (defaults(top_k=None).top_k, defaults().temperature) == (0, 1)
    assert defaults(temperature=0.6, do_sample=True).temperature == 0.6
    assert defaults(temperature=0.6, do_sample=False).temperature == 0
    with pytest.raises(OnwardError, match=r"generation_config\.json has a bad top_p = "):
        defaults(top_p=2)


def test_files_with_a_bom_and_crlf(folder):
    def behaviour():
        tokenizer = Tokenizer(ModelFiles(str(folder)))
        text = tokenizer.chat_template.render([{"role": "user", "content": "Hi"}])
        return text, tokenizer.encode(text), tokenizer.stop_token_ids

    (folder / "chat_template.jinja").write_text("Q:\n" + TEMPLATE)
    clean = behaviour()
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert behaviour() == clean


def test_tokenizer_config_is_optional(folder, reference_tokenizer):
    (folder / "tokenizer_config.json").unlink()
    tokenizer, text = Tokenizer(ModelFiles(str(folder))), "Hello there<|im_end|>"
    assert tokenizer.encode(text) == reference_tokenizer.encode(text)
    assert tokenizer.stop_token_ids == (2,)


def test_template_files_and_their_faults(folder):
    files, path, chat = ModelFiles(str(folder)), folder / "mine.jinja", [{"content": "x"}]
    path.write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    assert Tokenizer(files, str(path)).chat_template.render(chat) == "Q:\nx"
    with pytest.raises(OnwardError, match="cannot read the chat template"):
        Tokenizer(files, "missing.jinja")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(OnwardError, match="Git LFS"):
        Tokenizer(files, str(path))
    with pytest.raises(OnwardError, match="the chat template is invalid"):
        Tokenizer(files, "{% for %}")
    with pytest.raises(RequestError, match="must alternate"):
        Tokenizer(files, "{{ raise_exception('must alternate') }}").chat_template.render(chat)
    edit(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(RequestError, match="no chat template"):
        Tokenizer(files).chat_template.render(chat)


@settings(quick, max_examples=500)
@given(
    pieces=st.lists(st.sampled_from([b"a", b"b", b"ab", b"ba", b"\xc3", b"\xa9", b"\xa9a", b""])),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_detokenizer_equals_decoding_everything_again(pieces, stops):
    detokenizer, sent = Detokenizer(stops), ""
    for count, piece in enumerate(pieces, 1):
        sent += detokenizer.add(piece)
        text = b"".join(pieces[:count]).decode(errors="replace")
        if starts := [text.find(stop) for stop in stops if stop in text]:
            assert (sent, detokenizer.stopped) == (text[: min(starts)], True)
            return
        assert not detokenizer.stopped
        held = text.removeprefix(sent).removesuffix("\ufffd")
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + detokenizer.add(b"", last=True) == b"".join(pieces).decode(errors="replace")
