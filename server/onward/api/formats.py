"""How a choice is written, as a text completion or as a chat message."""

from typing import Any, Protocol

from onward.choice import Delta, ScoredToken

Json = dict[str, Any]


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, text: str) -> Json: ...

    def part(self, text: str, first: bool) -> Json: ...

    def logprobs(self, scores: list[ScoredToken]) -> Json: ...


class TextFormat:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, text: str) -> Json:
        return {"text": text}

    def part(self, text: str, first: bool) -> Json:
        return {"text": text}

    def logprobs(self, scores: list[ScoredToken]) -> Json:
        return {
            "tokens": [_label(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_alternatives(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }


class ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def part(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def logprobs(self, scores: list[ScoredToken]) -> Json:
        content = [
            _entry(score.token, score.logprob) | {"top_logprobs": [_entry(*t) for t in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None}


def describe(form: Format, delta: Delta, content: Json, with_logprobs: bool) -> Json:
    return {
        "index": delta.choice,
        **content,
        "logprobs": form.logprobs(delta.scores) if with_logprobs else None,
        "finish_reason": delta.finish_reason,
    }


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
