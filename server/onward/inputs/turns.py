"""Rearranges a chat for templates that want one system message, and then roles that alternate."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

Message = dict[str, Any]


def rearrangements(messages: list[Message], has_system_role: bool) -> Iterator[list[Message]]:
    """Each goes further than the last. A chat that is in order has none."""
    is_in_order = has_system_role and messages[-1]["role"] != "system"
    for step in (_one_system_message, _no_neighbours, _user_first):
        if (changed := step(messages)) != messages:
            is_in_order = False
            yield (messages := changed)
    # Some templates show the system message only as a part of a user's turn.
    if not is_in_order and (changed := _no_system_message(messages)) != messages:
        yield changed


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [_merge(system), *others] if system else others


def _no_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        neighbours = list(group)
        merged += neighbours if role == "tool" else [_merge(neighbours)]
    return merged


def _user_first(messages: list[Message]) -> list[Message]:
    """Many chats open with the assistant's greeting."""
    at = int(messages[0]["role"] == "system")
    if [message["role"] for message in messages[at : at + 1]] != ["assistant"]:
        return messages
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def _no_system_message(messages: list[Message]) -> list[Message]:
    return _no_neighbours([m | {"role": "user"} if m["role"] == "system" else m for m in messages])


def _merge(messages: list[Message]) -> Message:
    merged = dict(messages[0])
    for key in ("content", "reasoning", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged
