"""A GGUF file's tokenizer.json and tokenizer_config.json, such that the tokens are llama.cpp's."""

import base64
import re
from collections import Counter
from functools import cached_property
from typing import Any

from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from onward_protocol.hub.gguf.metadata import GgufMetadata
from onward_protocol.hub.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

Definition = dict[str, Any]

_SPACE = "\u2581"
_ADDED = {TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN}
"""These are found in a text before it is cut into words."""
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
"""llama.cpp makes control tokens of these, and stops at them, whatever the file says."""
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},  # The format spells it so.
    "t5": {"eos": 1, "unknown": 2},
}
_MAX_TOKEN_CHARACTERS = 1 << 10
_MAX_WORD_CHARACTERS = 512
"""A longer word is unknown to WordPiece, whose time grows with the cube of a word's length."""


class GgufVocabulary:
    def __init__(self, metadata: GgufMetadata) -> None:
        self._metadata, self._own = metadata, metadata.section("tokenizer.ggml")
        self._kind = self._own.require("model", str)
        if self._kind not in ("gpt2", *_DEFAULT_IDS):
            raise self._own.unsupported("model", "onward knows gpt2, llama, bert and t5")
        if self._kind == "gpt2" and self._own.get("pre", "default") not in PRE_TOKENIZERS:
            raise self._own.unsupported("pre", "onward does not know how it cuts text into words")
        if self._own.get("metaspace.prepend_scheme", "never") != "never" and self._kind == "gpt2":
            raise self._own.unsupported("metaspace.prepend_scheme", "onward cannot honour it")
        if "suppress_tokens" in self._own:
            raise self._own.unsupported("suppress_tokens", "onward cannot honour it")

    def declared_end_tokens(self) -> list[int]:
        """Those that take no search of the tokens."""
        return sorted({token for role in ("eos", "eot", "eom") for token in self._id(role)})

    def end_tokens(self) -> list[int]:
        named = [self._ids[text] for text in (*_END_TOKENS, "</s>") if text in self._ids]
        controls = (token for token in named if self._added[token] == TokenType.CONTROL)
        return sorted({*self.declared_end_tokens(), *controls})

    def tokenizer_json(self) -> Definition:
        kinds = {"gpt2": self._bpe, "llama": self._spm, "bert": self._wordpiece}
        parts = kinds.get(self._kind, self._unigram)()
        return {"added_tokens": self._added_tokens(), "post_processor": self._framing(), **parts}

    def tokenizer_config(self) -> Definition:
        config: Definition = {"tokenizer_class": "TokenizersBackend", "added_tokens_decoder": {}}
        for role, name in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
            for token in self._id(role):
                # Naming a token makes it special, but templates need the first two.
                if role in ("bos", "eos") or self._added.get(token) == TokenType.CONTROL:
                    config[f"{name}_token"] = self._tokens[token]
        named = self._metadata.section("tokenizer.chat_template")
        templates = {name: named.require(name, str) for name in named.keys()}  # noqa: SIM118
        if default := self._metadata.get("tokenizer.chat_template", ""):
            templates["default"] = default
        listed = [{"name": n, "template": self._with_bos(t)} for n, t in templates.items()]
        if listed:
            config["chat_template"] = listed if named.keys() else listed[0]["template"]
        return config

    def _with_bos(self, template: str) -> str:
        """llama.cpp starts a chat with it even if the template does not."""
        first = [self._tokens[token] for token in self._frame[0]]
        is_missing = first and "bos_token" not in template and first[0] not in template
        return "{{ bos_token }}" + template if is_missing else template

    @cached_property
    def _tokens(self) -> list[str]:
        tokens = self._own.strings("tokens")
        if "" in tokens:
            tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(tokens)]
        if max(map(len, tokens), default=0) > _MAX_TOKEN_CHARACTERS:
            raise self._own.fault(f"a token has over {_MAX_TOKEN_CHARACTERS} characters")
        return tokens

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        if len(ids) < len(self._tokens):
            [(text, _)] = Counter(self._tokens).most_common(1)
            raise self._own.fault(f"its vocabulary has {text!r:.80} twice")
        return ids

    @cached_property
    def _added(self) -> dict[int, TokenType]:
        size = len(self._tokens)
        types = self._own.numbers("token_type", size) if "token_type" in self._own else []
        added = {token: TokenType(kind) for token, kind in enumerate(types) if kind in _ADDED}
        if "</s>" in self._ids:  # llama.cpp finds it too, but in some vocabularies it is HTML.
            added.setdefault(self._ids["</s>"], TokenType.USER_DEFINED)
        ends = {text: TokenType.CONTROL for text in _END_TOKENS if text in self._ids}
        if "<|end|>" in ends and ends.keys() & {"<|call|>", "<|calls|>"}:
            ends["<|end|>"] = TokenType.USER_DEFINED  # In Solar Open it ends only the reasoning.
        return added | {self._ids[text]: kind for text, kind in ends.items()}

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens before a text, and those after it."""
        if self._kind == "bert":
            return self._needed_id("bos"), self._needed_id("seperator")
        usual = self._rules.adds_bos if self._kind == "gpt2" else self._kind == "llama"
        return (
            self._needed_id("bos") if self._own.get("add_bos_token", usual) else [],
            self._needed_id("eos") if self._own.get("add_eos_token", self._kind == "t5") else [],
        )

    @property
    def _rules(self) -> PreTokenizer:
        return PRE_TOKENIZERS[self._own.get("pre", "default")]

    def _id(self, role: str) -> list[int]:
        """Of the token that has this role, if one has."""
        token = self._own.get(f"{role}_token_id", _DEFAULT_IDS.get(self._kind, {}).get(role, -1))
        return [token] if 0 <= token < self._own.count_strings("tokens") else []

    def _needed_id(self, role: str) -> list[int]:
        if not (token := self._id(role)):
            raise self._own.unsupported(f"{role}_token_id", "it must be in the vocabulary")
        return token

    def _added_tokens(self) -> list[Definition]:
        # Only by the model's name does llama.cpp know that Phi-3 drops the space after them.
        is_phi3 = bool(re.search("phi-?3", self._metadata.get("general.name", "").lower()))
        return [
            {
                "id": token,
                "content": self._tokens[token],
                "special": kind != TokenType.USER_DEFINED,
                "rstrip": is_phi3 and self._tokens[token] not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for token, kind in sorted(self._added.items())
        ]

    def _framing(self) -> Definition:
        before, after = self._frame
        # RoBERTa has it between two texts, besides the token that ends the first.
        has_separator = self._own.get("add_sep_token", self._own.get("pre", "") == "roberta-bpe")
        between = self._id("seperator") if has_separator and self._kind != "bert" else []

        def framed(text: str, kind: int, before: list[int]) -> list[Definition]:
            start, end = (
                [{"SpecialToken": {"id": self._tokens[token], "type_id": kind}} for token in side]
                for side in (before, after)
            )
            return [*start, {"Sequence": {"id": text, "type_id": kind}}, *end]

        texts = {self._tokens[token]: token for token in before + between + after}
        return {
            "type": "TemplateProcessing",
            "single": framed("A", 0, before),
            "pair": framed("A", 0, before) + framed("B", 1, between),
            "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in texts.items()},
        }

    def _bpe(self) -> Definition:
        as_bytes = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": False,
            "use_regex": False,
        }
        steps = [*(_split(pattern, "Isolated") for pattern in self._rules.patterns), as_bytes]
        # A byte that has no token is dropped, and its neighbours must not merge across the gap.
        if missing := sorted(set(ByteLevel.alphabet()).difference(self._ids)):
            steps.append(_split(f"[{re.escape(''.join(missing))}]", "Removed"))
        model = {"type": "BPE", "vocab": self._ids, "merges": self._own.strings("merges")}
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": as_bytes,
            "model": model | {"ignore_merges": self._rules.ignores_merges},
        }

    def _spm(self) -> Definition:
        encoding = [_replace({"String": " "}, _SPACE)]
        decoding = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._own.get("add_space_prefix", True):
            encoding.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {"type": "BPE", "vocab": self._ids, "merges": self._merges_by_score()}
        return {
            "normalizer": {"type": "Sequence", "normalizers": encoding},
            "decoder": {"type": "Sequence", "decoders": decoding},
            "model": model | {"byte_fallback": True, "unk_token": self._unknown()},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours whose token has the best score, the leftmost first.

        So a run of spaces, whose tokens all have one score, grows from its start.
        """
        ids, scores, added = self._ids, self._scores(), self._added
        found = [
            (-scores[token], -cut, text)
            for text, token in ids.items()
            if token not in added
            for cut in range(1, len(text))
            if text[:cut] in ids and text[cut:] in ids
        ]
        return [(text[:-cut], text[-cut:]) for _, cut, text in sorted(found)]

    def _wordpiece(self) -> Definition:
        def respelled(token: int, text: str) -> str:
            """The converter marks the pieces that start a word, not those that go on."""
            if token in self._added:
                return text
            return text[1:] if text.startswith(_SPACE) else f"##{text}"

        lowercase = self._own.get("normalizer.lowercase", True)
        return {
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "lowercase": lowercase,
                "strip_accents": self._own.get("normalizer.strip_accents", lowercase),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {
                "type": "WordPiece",
                "vocab": {respelled(token, text): token for text, token in self._ids.items()},
                "unk_token": self._unknown(),
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": _MAX_WORD_CHARACTERS,
            },
        }

    def _unigram(self) -> Definition:
        steps: list[Definition] = [{"type": "NFC"}] * self._own.get("normalizer.nfc", False)
        if "precompiled_charsmap" in self._own:
            table = bytes(int(byte) & 255 for byte in self._own.numbers("precompiled_charsmap"))
            encoded = base64.b64encode(table).decode()
            steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        if self._own.get("remove_extra_whitespaces", False):
            steps += [_replace({"Regex": r"\A +| +\z"}, ""), _replace({"Regex": " +"}, " ")]
        scheme = "always" if self._own.get("add_space_prefix", False) else "never"
        spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme}
        vocabulary = list(zip(self._ids, self._scores(), strict=True))
        return {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": spaces,
            "decoder": spaces,
            "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": self._ids[self._unknown()]},
        }

    def _scores(self) -> list[float]:
        return self._own.numbers("scores", len(self._tokens))

    def _unknown(self) -> str:
        return self._tokens[self._needed_id("unknown")[0]]


def _split(pattern: str, behavior: str) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _replace(pattern: dict[str, str], content: str) -> Definition:
    return {"type": "Replace", "pattern": pattern, "content": content}
