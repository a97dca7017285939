"""`onward generate`, `chat` and `batch`, which need no server. Only replies go to stdout."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from onward.errors import ContextError, RequestError
from onward.options import ModelOptions
from onward.replicas.supervisor import Supervisor
from onward_protocol.runtime import logs

if TYPE_CHECKING:
    from onward.offline.llm import Stream

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BRIEF_REPLY = range(500)
"""So few tokens save less time by speculation than it takes to set up."""

_log = logging.getLogger("onward")

System = Annotated[str | None, Option(help="A system prompt.")]


@dataclass(frozen=True)
class SamplingOptions:
    """Named after a request's fields. None leaves the choice to the model's defaults."""

    max_tokens: Annotated[int | None, Option(help="Most tokens in a reply.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="0 is off.")] = None
    top_p: Annotated[float | None, Option(help="1 is off.")] = None
    min_p: Annotated[float | None, Option(help="0 is off.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same reply.")] = None
    stop: Annotated[list[str] | None, Option(help="Text that ends a reply. Repeatable.")] = None
    presence_penalty: Annotated[float | None, Option(help="0 is off.")] = None
    frequency_penalty: Annotated[float | None, Option(help="0 is off.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 is off.")] = None


def generate(
    system: System = None,
    *,
    sampling: SamplingOptions,
    options: ModelOptions,
    prompt: Annotated[str, Argument(help="The user's message, or - to read it from stdin.")],
) -> None:
    """Print a model's reply to one message."""
    if prompt == "-":
        prompt = _read(sys.stdin.read)
    if not prompt.strip():
        raise RequestError("the prompt is empty")
    is_left_to_us = options.speculate == "auto" and not options.draft_model
    if is_left_to_us and sampling.max_tokens in _BRIEF_REPLY:
        options = replace(options, speculate="off")
    with _conversation(options, sampling, system) as conversation:
        conversation.say(prompt)


def chat(system: System = None, *, sampling: SamplingOptions, options: ModelOptions) -> None:
    """Talk with a model."""
    with _conversation(options, sampling, system) as conversation, suppress(EOFError):
        if sys.stdin.isatty():
            _interact(conversation)
        while True:
            conversation.handle(_read(input))


class _TerminalChat:
    def __init__(
        self, stream_reply: "Callable[[list[dict[str, str]]], Stream]", system: str | None
    ) -> None:
        self._stream_reply = stream_reply
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._history = self._opening

    def handle(self, line: str) -> None:
        if line.strip() == "/clear":
            self._history = self._opening
        elif line.strip():
            self.say(line)

    def say(self, text: str) -> None:
        """What was shown of a reply stays in the history, even if it was interrupted."""
        messages, reply = [*self._history, {"role": "user", "content": text}], ""
        with closing(self._stream_reply(messages)) as parts:
            try:
                for part in parts:
                    reply += part.text
                    _show(part.reasoning, sys.stderr)
                    _show(part.text, sys.stdout)
            finally:
                print(flush=True)
                if reply:
                    self._history = [*messages, {"role": "assistant", "content": reply}]
        if part.finish_reason == "length":
            _log.info("the reply reached its limit of tokens, or the end of the context")


@contextmanager
def _conversation(
    options: ModelOptions, sampling: SamplingOptions, system: str | None
) -> Iterator[_TerminalChat]:
    # Where both are read together, a relay would put reasoning and notes out of order.
    if not (os.isatty(logs.STDERR) or os.path.sameopenfile(logs.STDOUT, logs.STDERR)):
        logs.protect(logs.STDERR)
    with Supervisor(options.replica_config()) as supervisor:
        # These take a while, in which the worker is already loading.
        from onward.endpoints.completions_base import GenerationRequest
        from onward.endpoints.schema import validate
        from onward.offline.outputs import streamed_outputs
        from onward.offline.requests import CHAT
        from onward.offline.runtime import BackgroundModel

        def stream_reply(messages: list[dict[str, str]]) -> "Stream":
            reply = background.call(lambda: CHAT.prepare(background.model, messages, fields))
            return background.iterate(streamed_outputs(reply))

        fields = asdict(sampling)
        validate(GenerationRequest, fields)  # A bad flag need not wait for the model.
        with closing(BackgroundModel(options, supervisor)) as background:
            yield _TerminalChat(stream_reply, system)


def _interact(conversation: _TerminalChat) -> None:
    import readline  # noqa: F401  Importing it gives `input` editing keys and history.

    _log.info("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves")
    while True:
        try:
            conversation.handle(_read(lambda: input("> " if sys.stdout.isatty() else "")))
        except ContextError as error:
            _log.info("the context is full: %s. /clear starts a new conversation", error)
        except RequestError as error:
            _log.info("error: %s", error)
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            raise


def _read(reader: Callable[[], str]) -> str:
    try:
        return reader().encode(errors="surrogateescape").decode("utf-8-sig")
    except UnicodeError:  # The locale decides which step finds the fault.
        raise RequestError("the input is not UTF-8 text") from None


def _show(text: str, file: TextIO) -> None:
    if file.isatty():  # A model's text must not drive the terminal.
        text = _CONTROLS.sub("", text)
    print(
        text.encode(file.encoding, "replace").decode(file.encoding), end="", file=file, flush=True
    )


def batch(
    options: ModelOptions,
    requests: Annotated[Path, Argument(help="A request on each line, in OpenAI's batch format.")],
    output: Annotated[Path, Option("--output", "-o", help="For the results.", metavar="FILE")],
) -> None:
    """Run a file of requests. Repeat the command to resume."""
    from onward.offline.batch import run_batch

    logs.protect(logs.STDERR)
    try:
        run_batch(options, requests, output)
    except KeyboardInterrupt:
        _log.info("interrupted; the same command resumes")
        raise
