"""How a choice is written, as a text completion or as a chat message."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from onward.endpoints.schema import Json
from onward.generation.generation import Delta, Generation, ScoredToken
from onward.structured.chat_format import OutputSpec
from onward.structured.parser import OutputParser
from onward.structured.parts import CallPiece, Parts
from onward.structured.repeats import RepeatFilter
from onward_protocol.sampling import NO_LOGPROBS


class ChoiceWriter(ABC):
    """Each choice has its own, which is given either the whole choice or each part in turn."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, with_token_ids: bool) -> None:
        self._prompt, self._with_token_ids = generation.prompt, with_token_ids
        self._with_logprobs = generation.text.num_logprobs != NO_LOGPROBS
        self._is_first = True
        self._repeats = RepeatFilter(sets) if (sets := generation.text.sets) else None

    @abstractmethod
    def whole(self, delta: Delta) -> Json: ...

    @abstractmethod
    def part(self, delta: Delta) -> Json | None:
        """None if there is nothing to tell yet."""

    def opener(self, index: int) -> Json | None:
        """What a stream sends before any choice's first part."""
        return None

    def reply_fields(self, delta: Delta) -> Json:
        """What the first choice adds at the top of a whole reply."""
        return {}

    @abstractmethod
    def _logprobs(self, scores: Collection[ScoredToken]) -> Json: ...

    def _without_repeats(self, delta: Delta, parts: Parts) -> tuple[Delta, Parts]:
        if self._repeats:
            parts = self._repeats.apply(parts, last=delta.finish_reason is not None)
            if self._repeats.is_cut and delta.finish_reason:
                delta = delta._replace(finish_reason="length")
        return delta, parts

    def _has_news(self, delta: Delta) -> bool:
        """Besides text."""
        return bool(delta.scores or delta.finish_reason or self._with_token_ids)

    def _describe(self, delta: Delta, content: Json) -> Json:
        self._is_first = False
        choice = {
            "index": delta.choice,
            **content,
            "logprobs": self._logprobs(delta.scores) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice


class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, delta: Delta) -> Json:
        delta, parts = self._without_repeats(delta, Parts(content=delta.text))
        content: Json = {"text": parts.content}
        if self._with_token_ids and self._is_first:
            content["prompt_token_ids"] = self._prompt.token_ids
        return self._describe(delta, content | _prompt_logprobs(delta))

    def part(self, delta: Delta) -> Json | None:
        return self.whole(delta) if delta.text or self._has_news(delta) else None

    def _logprobs(self, scores: Collection[ScoredToken]) -> Json:
        return {
            "tokens": (_label(score.token) for score in scores),
            "token_logprobs": (score.logprob for score in scores),
            "top_logprobs": (_alternatives(score) for score in scores),
            "text_offset": (score.offset for score in scores),
        }


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, with_token_ids: bool, form: OutputSpec) -> None:
        super().__init__(generation, with_token_ids)
        self._parser = OutputParser(form) if form.needs_parser else None
        self._may_call = form.tool_use is not None

    def whole(self, delta: Delta) -> Json:
        delta, fields = self._read(delta)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None, "refusal": None} | fields
        return self._describe(delta, {"message": message})

    def part(self, delta: Delta) -> Json | None:
        delta, fields = self._read(delta)
        if not (any(fields.values()) or self._has_news(delta)):
            return None
        return self._describe(delta, {"delta": fields})

    def opener(self, index: int) -> Json:
        """OpenAI's client needs choices to appear in order, and at first without logprobs."""
        fields = {"role": "assistant", "content": None if self._may_call else ""}
        nothing = Delta(index, "", [], [], None, 0)
        return self._describe(nothing, {"delta": fields}) | {"logprobs": None}

    def reply_fields(self, delta: Delta) -> Json:
        return _prompt_logprobs(delta)

    def _read(self, delta: Delta) -> tuple[Delta, Json]:
        """The delta, with a chat's finish reason, and the fields that it adds to the message."""
        if not (parser := self._parser):
            delta, parts = self._without_repeats(delta, Parts(content=delta.text))
            return delta, {"content": parts.content}
        parts = parser.add(delta.text, last=delta.finish_reason is not None)
        delta, parts = self._without_repeats(delta, parts)
        fields: Json = {"content": parts.content} if parts.content or not parser.called else {}
        if parts.reasoning:
            fields["reasoning"] = parts.reasoning
        if parts.calls:
            fields["tool_calls"] = list(map(_call, parts.calls))
        if parser.is_cut:
            delta = delta._replace(finish_reason="length")
        elif parser.called and delta.finish_reason == "stop":
            delta = delta._replace(finish_reason="tool_calls")
        return delta, fields

    def _logprobs(self, scores: Collection[ScoredToken]) -> Json:
        content = (
            _entry(score.token, score.logprob) | {"top_logprobs": [_entry(*t) for t in score.top]}
            for score in scores
        )
        return {"content": content, "refusal": None}


def _prompt_logprobs(delta: Delta) -> Json:
    return {"prompt_logprobs": iter(delta.prompt_logprobs)} if delta.prompt_logprobs else {}


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}


def _alternatives(score: ScoredToken) -> dict[str, float] | None:
    """The likeliest tokens, and always the chosen one."""
    if score.logprob is None:
        return None
    return {_label(token): value for token, value in [*score.top, (score.token, score.logprob)]}


def _entry(token: bytes, logprob: float | None) -> Json:
    return {"token": _label(token), "logprob": logprob, "bytes": list(token)}


def _label(token: bytes) -> str:
    """Parts of characters are spelled as bytes, so that different tokens keep different labels."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
