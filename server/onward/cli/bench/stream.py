"""Turns the recorded bytes of a streamed response into counts and times."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from onward.errors import printable

Piece = tuple[float, bytes]
"""Bytes of a response, with the seconds from sending the request to their arrival."""

_CAUSE_LENGTH = 200
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass(frozen=True)
class CompletedRequest:
    input_tokens: int
    output_tokens: int
    chunk_times: list[float]
    """Seconds from sending the request to each chunk of output. There is at least one."""
    latency: float


@dataclass(frozen=True)
class FailedRequest:
    cause: str


def parse_stream(pieces: list[Piece]) -> CompletedRequest | FailedRequest:
    chunk_times: list[float] = []
    finished_at = None
    counts = None
    for time, data in events(pieces):
        try:
            event = json.loads(data)
            if event.get("error"):
                return FailedRequest(f"error in the stream: {error_message(data)}")
            if usage := event.get("usage"):
                counts = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            for choice in event.get("choices") or ():
                if _has_output(choice):
                    chunk_times.append(time)
                if choice.get("finish_reason"):
                    finished_at = time
        except (ValueError, ArithmeticError, KeyError, TypeError, AttributeError, RecursionError):
            return FailedRequest(f"malformed event: {error_message(data)}")
    if finished_at is None:
        return FailedRequest("the response is not a stream that ends with a finish_reason")
    if counts is None:
        return FailedRequest(
            "the stream has no token counts (stream_options.include_usage is ignored)"
        )
    # A reply of one token may have no text: an end of sequence, or part of a character.
    return CompletedRequest(*counts, chunk_times or [finished_at], latency=pieces[-1][0])


def error_message(body: bytes) -> str:
    """The message of an OpenAI-style error, or else the body's start, as one printable line."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        text = body.decode(errors="replace")
    return printable(text[:_CAUSE_LENGTH])


def _has_output(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(delta.get(field) for field in _OUTPUT_FIELDS)


def events(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Each `data:` line's payload, with the time at which the line was complete."""
    line = bytearray()
    for time, piece in pieces:
        for part in piece.splitlines(keepends=True):
            line += part
            if part.endswith((b"\n", b"\r")):
                name, _, data = bytes(line).partition(b":")
                if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                    yield time, data
                line.clear()
