"""From text to the tokens of transformers' AutoTokenizer and back, without importing torch."""

import codecs
import hashlib
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

from tokenizers import Encoding

from onward.errors import RequestError
from onward.inputs.auto_tokenizer import load_pretrained
from onward.inputs.chat_template import ChatTemplate
from onward.inputs.generation_config import read_defaults, read_stop_token_ids
from onward_protocol.hub.model_files import ModelFiles

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_CHARACTERS_PER_TOKEN = 8
"""More than ordinary text has."""
_MAX_CHARACTERS_PER_TOKEN = 32
_ALWAYS_READ_CHARACTERS = 1 << 16
_BRIEF_CHARACTERS = 1 << 12
_TURN_CACHE_BYTES = 32 << 20
_TURN_BYTES = 256
"""What a cached turn takes besides its tokens."""


class Frame(NamedTuple):
    """Learnt once, so that texts can be cut and paired as plain lists."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None = None
    """How many of `between` come before the second text's token type starts, if it has its own."""

    @classmethod
    def of(cls, example: Encoding) -> Self:
        gaps: list[list[int]] = [[], [], []]
        gap, second_type = 0, None
        for token, text, kind in zip(
            example.ids, example.sequence_ids, example.type_ids, strict=True
        ):
            if kind and second_type is None:
                second_type = len(gaps[1])
            if text is None:
                gaps[gap].append(token)
            else:
                gap = 2 if text == example.n_sequences - 1 else 1
        return cls(gaps[0], gaps[1], gaps[2], second_type)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def second_start(self, first: list[int]) -> int:
        """0 if all tokens have one type."""
        if self.second_type is None:
            return 0
        return len(self.before) + len(first) + self.second_type


NO_FRAME = Frame([], [], [])


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        pretrained = load_pretrained(files)
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_of = _byte_alphabet(self._backend.decoder)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token in added if added[token].special)
        self.stop_token_ids = read_stop_token_ids(files, pretrained.eos_token_id)
        self.defaults = read_defaults(files)
        self.chat_template = ChatTemplate(pretrained, chat_template)
        self.token_bytes = cache(self._token_bytes)
        self._turns = TurnCache(self.encode_each)

    @cached_property
    def single_frame(self) -> Frame:
        return Frame.of(self._backend.encode("a"))

    @cached_property
    def pair_frame(self) -> Frame:
        return Frame.of(self._backend.encode("a", "a"))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def encode_chat(self, text: str, scope: str) -> list[int]:
        """Without special tokens. Only turns that are new to `scope` are tokenized."""
        return self._turns.encode(self.chat_template.split_turns(text), scope)

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Side by side, and without special tokens."""
        # Waking the library's threads would take longer, but this way holds the GIL.
        if len(texts) == 1 and len(texts[0]) < _BRIEF_CHARACTERS:
            return [self._backend.encode(texts[0], add_special_tokens=False).ids]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def opening(self, text: str, tokens: int, param: str) -> str:
        """The text, or else a start of it that has well over this many tokens."""
        return self._enough(text, tokens, param, lambda size: text[:size])

    def ending(self, text: str, tokens: int, param: str) -> str:
        """The text, or else an end of it that has well over this many tokens."""
        return self._enough(text, tokens, param, lambda size: text[-size:])

    def _enough(self, text: str, tokens: int, param: str, cut: Callable[[int], str]) -> str:
        """Tokenizing takes up to 200 bytes a character, so a long text must earn each doubling."""
        size = _CHARACTERS_PER_TOKEN * tokens
        max_size = max(_MAX_CHARACTERS_PER_TOKEN * tokens, _ALWAYS_READ_CHARACTERS)
        # A cut can add tokens, but it cannot double them.
        while size < len(text) and len(self.encode(cut(size))) <= 2 * tokens:
            if size == max_size:
                limit = f"for a context of {tokens} tokens the limit is {max_size}"
                raise RequestError(f"a text has {len(text)} characters; {limit}", param)
            size = min(2 * size, max_size)
        return cut(size)

    def decode(self, token_ids: list[int]) -> str:
        """A whole text, control tokens included."""
        [text] = self._backend.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def piece(self, token: int) -> str:
        """As the vocabulary spells it. A model may have more rows than tokens."""
        return self._backend.id_to_token(token) or ""

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        piece = self.piece(token)
        if all(character in self._byte_of for character in piece):
            return bytes(self._byte_of[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders trim the start of a text, so the piece must not come first.
        text: str = (
            self._backend.decoder.decode(["a", piece])[1:] if self._backend.decoder else piece
        )
        return text.encode()


def _byte_alphabet(decoder: Any) -> dict[str, int]:
    """The byte that each character stands for, if the vocabulary is spelled in that way."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if "ByteLevel" not in repr(decoder):  # It may stand alone or within a sequence.
        return {}
    characters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    return {character: byte for byte, character in characters.items()}


class TurnCache:
    """The tokens of recent turns, since a chat sends its whole history again with each new one.

    Safe to use from several threads.
    """

    def __init__(self, encode_each: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode_each = encode_each
        self._entries = OrderedDict[bytes, "array[int]"]()
        self._size, self._lock = 0, threading.Lock()

    def encode(self, turns: list[str], scope: str) -> list[int]:
        """Scopes share nothing, or a quick reply would tell what another has sent."""
        salt = hashlib.sha256(scope.encode()).digest()
        keys = [hashlib.sha256(salt + turn.encode()).digest() for turn in turns]
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
        new = {key: turn for key, turn in zip(keys, turns, strict=True) if key not in found}
        for key, tokens in zip(new, self._encode_each(list(new.values())), strict=True):
            found[key] = array("i", tokens)
        self._keep(found)
        return array("i", b"".join(found[key] for key in keys)).tolist()

    def _keep(self, used: dict[bytes, "array[int]"]) -> None:
        with self._lock:
            for key, tokens in used.items():
                self._size += 0 if key in self._entries else _weight(tokens)
                self._entries[key] = tokens
                self._entries.move_to_end(key)
            while self._size > _TURN_CACHE_BYTES:
                self._size -= _weight(self._entries.popitem(last=False)[1])


def _weight(tokens: "array[int]") -> int:
    return _TURN_BYTES + tokens.itemsize * len(tokens)


class Detokenizer:
    """Turns a stream of tokens into a stream of text, in time linear in its length.

    It holds back an incomplete character, and whatever may turn out to begin a stop string.
    """

    def __init__(self, stops: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self.stops = stops
        self.stopped = False
        self.length = 0
        """Characters decoded so far, whether released or held."""
        self._include_stop = include_stop
        self._undecoded = b""
        self._held = ""

    def add(self, token_bytes: bytes, *, last: bool = False) -> str:
        """The text that is now safe to send. Add nothing more once `stopped`."""
        pending = self._undecoded + token_bytes
        text, used = codecs.utf_8_decode(pending, "replace", last)
        self._undecoded = pending[used:]
        self.length += len(text)
        text, self._held = self._held + text, ""
        if not self.stops:
            return text
        if matches := [(at, len(stop)) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            start, length = min(matches)
            return text[: start + length * self._include_stop]
        end = len(text) if last else min(_unfinished_match(text, stop) for stop in self.stops)
        self._held = text[end:]
        return text[:end]


def _unfinished_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
