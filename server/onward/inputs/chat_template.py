"""Renders a conversation so that only the template can write control tokens.

Wherever a message spells out a control token, a secret mark is put inside the spelling. The
tokenizer then finds no control token there, drops the mark, and encodes ordinary characters.
The tags of reasoning in an assistant's turn get no mark, since the template must find them.
"""

import inspect
import re
import secrets
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import groupby, pairwise
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from onward.errors import RequestError
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import refuse_pointer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def _secret() -> str:
    return f"{secrets.randbits(128):039d}"  # Digits survive a template's filters, such as `upper`.


_MARK, _IMAGE = _secret(), _secret()
_IMAGE_MARK = re.compile(f"\0{_IMAGE}([0-9]+)\0")
_SEARCH_CHARACTERS = 1 << 15
"""At a time, since a search holds the GIL."""
_REASONING_TAG = re.compile(r"[<\[]/?(\w+:)?(think|thought)[>\]]", re.IGNORECASE)
_SPLIT_AT = re.compile(r"""\.split\(['"](.+?)['"]""")
_REMOVED = re.compile(r"""[.|] *replace\(['"]([^'"]+)['"], *(?:''|"")\)""")
_PROBE = "Compile now, not during a request."


def image_mark(index: int) -> str:
    """Stands for an image in a message's content, which can so stay a string until rendered."""
    return f"\0{_IMAGE}{index}\0"


def image_order(messages: list[dict[str, Any]]) -> list[int]:
    return [int(index) for m in messages for index in _IMAGE_MARK.findall(m["content"])]


class ChatTemplate:
    def __init__(self, pretrained: "PreTrainedTokenizerFast", override: str | None) -> None:
        self._pretrained = pretrained
        if override is not None:
            pretrained.chat_template = _read_template(override)
        self.source = str(pretrained.chat_template)
        self.added_tokens: dict[str, int] = pretrained.get_added_vocab()
        # Some templates write control tokens that the tokenizer does not call special.
        controls = [
            token
            for token in pretrained.added_tokens_decoder.values()
            if token.special or (token.content in self.source and not token.content.isspace())
        ]
        branches = _branches(token.content for token in controls)
        starts = [f"{first}(?={rest})" for first, rest in branches]
        self._spelling_start = re.compile("|".join(starts) or "(?!)")
        self._longest = max((len(token.content) for token in controls), default=0)
        self._beginnings = {t.content[:n] for t in controls for n in range(1, len(t.content))}
        self._first_character = re.compile("|".join(first for first, _ in branches) or "(?!)")
        self._removed = _REMOVED.findall(self.source)
        cuts = _SPLIT_AT.findall(self.source)
        tags = [s for t in controls if (s := t.content) in cuts or _REASONING_TAG.fullmatch(s)]
        self._reasoning_tag = re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")
        self._tag_names = {token.content[1:-1] for token in controls} - {""}
        self._separates = _separates_text(controls, pretrained.backend_tokenizer)
        arguments = inspect.signature(type(pretrained).apply_chat_template).parameters
        self._reserved = {*arguments, *pretrained.special_tokens_map, "conversations", "messages"}
        _drop_marks(pretrained.backend_tokenizer, any(token.normalized for token in controls))
        # Some templates for images read only lists of parts, and skip a string in silence.
        self._wants_parts = False
        self._wants_parts = not self._shows(_PROBE) and self._shows([_text_part(_PROBE)])

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        kwargs: dict[str, Any] | None = None,
        *,
        new_turn: bool = True,
        continue_turn: bool = False,
    ) -> str:
        """The prompt for the next assistant turn. It already holds any BOS token.

        `kwargs` are further variables for the template, such as `enable_thinking`.
        """
        variables = {name: self._mark(value) for name, value in (kwargs or {}).items()}
        # Documents are data for the template, though transformers names them as an argument.
        if taken := self._reserved.intersection(variables) - {"documents"}:
            message = f"chat_template_kwargs cannot set {min(taken)}"
            raise RequestError(message, "chat_template_kwargs")
        if not self._pretrained.chat_template:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or pass --chat-template"
            )
        variables["tools"] = self._mark(tools or None)
        variables |= {"add_generation_prompt": new_turn, "continue_final_message": continue_turn}
        marked = list(map(self._mark_message, messages))
        try:
            return self._apply(marked, variables)
        except RequestError:
            if not (continue_turn and marked[-1]["role"] == "assistant"):
                raise
        return self._continue_reasoning(marked, variables)

    def _apply(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        chat = list(map(self._with_parts, messages))
        try:
            return str(self._pretrained.apply_chat_template(chat, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).replace(_MARK, "")
            raise RequestError(f"the chat template failed: {reason:.300}", "messages") from error

    def _continue_reasoning(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Hides the last turn's tags, since a turn that the template rewrites cannot be continued.

        The template then takes it for a turn with no reasoning, and may open it with empty tags.
        """
        mark, last = _secret(), messages[-1]
        content = self._reasoning_tag.sub(lambda t: t[0][0] + mark + t[0][1:], last["content"])
        prompt = self._apply([*messages[:-1], last | {"content": content}], variables)
        return re.sub(rf"(<think>\s*)?</think>\s*(?=<{mark})|{mark}", "", prompt)

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self.render([{"role": "user", "content": content}])
        except RequestError as error:
            if isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                message = f"the chat template is invalid: {error.__cause__}"
                raise OnwardError(message) from error
            return False

    def _with_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if not isinstance(content, str) or not (self._wants_parts or _IMAGE in content):
            return message
        parts = []
        for text in _IMAGE_MARK.split(content)[::2]:
            parts += [{"type": "image"}, _text_part(text)] if text else [{"type": "image"}]
        return message | {"content": parts[1:] or [_text_part("")]}

    def _mark_message(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if message.get("role") != "assistant" or not isinstance(content, str):
            return dict(self._mark(message))
        pieces = self._reasoning_tag.split(content)
        pieces[:-1:2] = [self._mark_ending(self.mark_text(piece)) for piece in pieces[:-1:2]]
        pieces[-1] = self.mark_text(pieces[-1])
        return dict(self._mark(message | {"content": ""}), content="".join(pieces))

    def _mark_ending(self, text: str) -> str:
        """A template may cut out what follows this text, and so let a later piece complete it."""
        starts = range(max(len(text) - self._longest, 0), len(text))
        return _MARK.join(_cut(text, (at + 1 for at in starts if text[at:] in self._beginnings)))

    def _mark(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mark_text(value)
        if isinstance(value, dict):
            return {self._mark_key(key): self._mark(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._mark(entry) for entry in value]
        return value

    def mark_text(self, text: str) -> str:
        shortened = reduce(lambda text, word: text.replace(word, ""), self._removed, text)
        if shortened != text and any(self._spellings(shortened)):  # The template may complete one.
            return self._first_character.sub(rf"\g<0>{_MARK}", text)
        if len(text) <= _SEARCH_CHARACTERS and not self._spelling_start.search(text):
            return text
        return _MARK.join(_cut(text, (match.end() for match in self._spellings(text))))

    def split_turns(self, prompt: str) -> list[str]:
        """Pieces whose tokens, one after another, are those of the whole."""
        spellings = self._spellings(prompt) if self._separates else ()
        return _cut(prompt, (match.start() for match in spellings))

    def _spellings(self, text: str) -> Iterator[re.Match[str]]:
        """The first character of each control token."""
        for start in range(0, len(text), _SEARCH_CHARACTERS):
            end = start + _SEARCH_CHARACTERS
            matches = self._spelling_start.finditer(text, start, end + self._longest)
            yield from (match for match in matches if match.start() < end)

    def _mark_key(self, key: str) -> Any:
        """Some templates write a schema's keys as `<key>`, which could complete a spelling."""
        return key[0] + _MARK + key[1:] if key in self._tag_names else self._mark(key)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _cut(text: str, places: Iterable[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


def _separates_text(controls: list[AddedToken], backend: Tokenizer) -> bool:
    """Whether a control token is found wherever it is spelled, whatever stands before it.

    The tokenizer first cuts a text at such tokens, and then treats each stretch by itself.
    """
    added = backend.get_added_tokens_decoder().values()
    inner = {character for token in added for character in token.content[1:]}
    return not (
        backend.encode_special_tokens
        or any(token.lstrip or token.single_word for token in added)
        or any(t.normalized or t.content[0] in inner or t.content[0].isspace() for t in controls)
    )


def _branches(words: Iterable[str]) -> list[tuple[str, str]]:
    """Patterns for each first character and for what must follow it.

    They form a tree, so that a search takes no longer for hundreds of words than for a few.
    """
    branches = []
    for first, group in groupby(sorted(words), lambda word: word[0]):
        shared = commonprefix(rests := [word[1:] for word in group])  # noqa: RUF071
        rests = [rest.removeprefix(shared) for rest in rests]
        endings = "|".join(map("".join, _branches(rests))) if all(rests) else ""
        branches.append((re.escape(first), f"{re.escape(shared)}(?:{endings})"))
    return branches


def _drop_marks(backend: Tokenizer, controls_are_normalized: bool) -> None:
    """Marks go in the first stage that comes after the search for control tokens."""
    if controls_are_normalized:
        splits = [pre_tokenizers.Split(_MARK, "removed"), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in splits if s is not None])
    else:
        steps = [normalizers.Replace(_MARK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])


def _read_template(template_or_path: str) -> str:
    if "{{" in template_or_path or "{%" in template_or_path:
        return template_or_path
    try:
        source = Path(template_or_path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OnwardError(f"cannot read the chat template: {error}") from error
    refuse_pointer(Path(template_or_path))
    return source
