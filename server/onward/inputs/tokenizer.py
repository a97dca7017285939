"""A model's tokenizer: the tokens of transformers' AutoTokenizer, without importing torch."""

import re
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from onward.errors import RequestError
from onward.inputs.auto_tokenizer import load_pretrained
from onward.inputs.chat_template import ChatTemplate
from onward.inputs.frame import Frame
from onward.inputs.generation_config import read_defaults, read_stop_token_ids
from onward.inputs.turn_cache import TurnCache
from onward_protocol.hub.model_files import ModelFiles

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_CHARACTERS_PER_TOKEN = 8
"""More than ordinary text has."""
_MOST_CHARACTERS_PER_TOKEN = 32
_ALWAYS_READ_CHARACTERS = 1 << 16
_BRIEF_CHARACTERS = 1 << 12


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
        most = max(_MOST_CHARACTERS_PER_TOKEN * tokens, _ALWAYS_READ_CHARACTERS)
        # A cut can add tokens, but it cannot double them.
        while size < len(text) and len(self.encode(cut(size))) <= 2 * tokens:
            if size == most:
                limit = f"for a context of {tokens} tokens the limit is {most}"
                raise RequestError(f"a text has {len(text)} characters; {limit}", param)
            size = min(2 * size, most)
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
