"""Runs the choices of one request, and turns their tokens into events."""

import hashlib
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from onward.engine.budget import Reservation
from onward.engine.request import Caller, Rows, Usage
from onward.engine.stream import RequestStream
from onward.generation.beams import BeamSearch, BeamSearcher
from onward.generation.events import (
    ChoiceFinish,
    ChoiceUpdate,
    ContentEvent,
    FinishReason,
    TextDelta,
)
from onward.generation.logprobs import (
    PackedLogprobs,
    PromptLogprobs,
    Score,
    ScoredToken,
    read_score,
)
from onward.generation.parsing import EventParser
from onward.generation.served_model import ServedModel
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Detokenizer, Tokenizer
from onward.offload import offload
from onward.structured.chat_format import OutputSpec
from onward.structured.parser import OutputParser
from onward.structured.repeats import Sets
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.limits import Task
from onward_protocol.requests import Submit
from onward_protocol.sampling import NO_LOGPROBS, SamplerSettings

_ECHOED_TOKEN_BYTES = 48

Read = TypeVar("Read")


@dataclass(frozen=True, slots=True)
class OutputOptions:
    """How a choice's tokens become its events."""

    spec: OutputSpec = field(default_factory=OutputSpec)
    sets: Sets | None = None
    stops: Sequence[str] = ()
    """They are not sought inside a tool call."""
    min_tokens: int = 0
    """Stop strings are sought only in the text that follows this many tokens."""
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    num_logprobs: int = NO_LOGPROBS
    num_prompt_logprobs: int = NO_LOGPROBS


class Choice:
    """One output as it grows: rows go in, and updates come out."""

    restarts = False
    """Whether its sequence is to be dropped for a new one."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        sampling: SamplerSettings,
        options: OutputOptions,
        tokenizer: Tokenizer,
    ) -> None:
        self.index, self.completion_tokens = index, 0
        self.finish_reason: FinishReason | None = None
        self._sampling, self._options, self._tokenizer = sampling, options, tokenizer
        spec, sets = options.spec, options.sets
        self._hidden = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        if spec.marker_ids:  # The parser needs them.
            self._hidden = self._hidden.difference(spec.marker_ids.values())
        self._detokenizer = Detokenizer(include_stop=options.include_stop)
        self._parser = EventParser(spec, sets) if spec.needs_parser or sets else None
        self._call_finder = OutputParser(spec) if spec.tool_use and options.stops else None
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[ScoredToken] = []
        self._packed_text, self._packed_ids = bytearray(), array("i")
        self._packed_logprobs: PackedLogprobs | None = None

        self._echo_length = 0
        self._echo_offsets: list[int] = []
        """Of the prompt tokens whose logprobs are still to come, last first."""
        if options.echo:
            self._echo(prompt)
        length, alternatives = len(prompt.token_ids), options.num_prompt_logprobs
        self._prompt_logprobs = None
        if alternatives != NO_LOGPROBS:
            self._prompt_logprobs = PromptLogprobs(length, alternatives, tokenizer.token_bytes)
        self._prompt_rows = length - 1 if self._echo_offsets or self._prompt_logprobs else 0
        """How many are still to come."""
        self.needs_model = bool(sampling.max_tokens or self._prompt_rows)

    def adapt(self, submit: Submit) -> Submit:
        """Its own sequence, given one that only continues its prompt."""
        rows = self._prompt_rows
        return replace(submit, first_row=submit.first_row - rows) if rows else submit

    def advance(self, rows: Rows) -> None:
        _, output, span, finish = rows
        assert output.tokens is not None
        num_logprobs = self._options.num_logprobs
        for row in span:
            token = output.tokens.item(row)
            score = None if num_logprobs == NO_LOGPROBS else read_score(output, row, num_logprobs)
            if self._prompt_rows:
                self._prompt_rows -= 1
                if score and self._echo_offsets:
                    self._record(token, score, self._echo_offsets.pop())
                if self._prompt_logprobs and output.logprobs:
                    self._prompt_logprobs.add(token, output.logprobs, row)
                continue
            self.add(token, score)
            if self.finish_reason:
                return
        if finish:
            self.finish("length")

    def add(self, token: int, score: Score | None) -> None:
        """A generated token, which finishes the choice if it is a stop token or ends a stop."""
        detokenizer, options = self._detokenizer, self._options
        if score and options.num_logprobs != NO_LOGPROBS:
            self._record(token, score, self._echo_length + detokenizer.length)
        self.completion_tokens += 1
        self._token_ids.append(token)
        is_stop = token in self._sampling.stop_token_ids
        if token not in self._hidden and (options.include_stop or not is_stop):
            piece = self._tokenizer.token_bytes(token)
            seeks = not self._is_in_call(piece) and self.completion_tokens > options.min_tokens
            detokenizer.stops = options.stops if seeks else ()
            self._texts.append(detokenizer.add(piece))
        if is_stop or detokenizer.stopped:
            self.finish("stop")

    def finish(self, reason: FinishReason) -> None:
        if not self._detokenizer.stopped:
            self._texts.append(self._detokenizer.add(b"", last=True))
        self.finish_reason = reason

    def take(self) -> ChoiceUpdate:
        """Whatever has been added since the last call."""
        update = self._update("".join(self._texts), self._token_ids, self._logprobs)
        self._texts, self._token_ids, self._logprobs = [], [], []
        return update

    def pack(self) -> int:
        """Keeps it instead, in a tenth of the memory of objects. Returns the bytes gained."""
        text = "".join(self._texts).encode()
        self._packed_text += text
        self._packed_ids.extend(self._token_ids)
        size = len(text) + self._packed_ids.itemsize * len(self._token_ids)
        if self._logprobs:
            self._packed_logprobs = self._packed_logprobs or PackedLogprobs()
            size += self._packed_logprobs.extend(self._logprobs)
        self._texts, self._token_ids, self._logprobs = [], [], []
        return size

    def unpack(self) -> ChoiceUpdate:
        """All that was packed, once the choice has finished."""
        text, token_ids = self._packed_text.decode(), self._packed_ids.tolist()
        return self._update(text, token_ids, self._packed_logprobs or ())

    def _update(
        self, text: str, token_ids: list[int], logprobs: Collection[ScoredToken]
    ) -> ChoiceUpdate:
        reason = self.finish_reason
        content: list[ContentEvent]
        if parser := self._parser:
            content = parser.add(text, last=reason is not None)
            reason = reason and parser.finish_reason(reason)
        else:
            content = [TextDelta(text)] if text else []
        finish = ChoiceFinish(reason, self._prompt_logprobs) if reason else None
        return ChoiceUpdate(
            self.index, content, finish, token_ids, logprobs, self.completion_tokens
        )

    def _is_in_call(self, piece: bytes) -> bool:
        if not (finder := self._call_finder):
            return False
        was_in_call = finder.in_call
        finder.add(piece.decode(errors="replace"))
        return was_in_call or finder.in_call

    def _echo(self, prompt: Prompt) -> None:
        pieces = [self._tokenizer.token_bytes(token) for token in prompt.token_ids]
        text = b"".join(pieces).decode(errors="replace") if prompt.text is None else prompt.text
        self._texts.append(text)
        self._echo_length = len(text)
        if self._options.num_logprobs == NO_LOGPROBS:
            return
        detokenizer, ends = Detokenizer(), []
        for piece in pieces:
            detokenizer.add(piece)
            ends.append(detokenizer.length)
        # Whatever the tokenizer put before the text, such as BOS, takes no room in it.
        added = max(detokenizer.length - len(text), 0)
        self._echo_offsets = [max(end - added, 0) for end in reversed(ends[:-1])]
        self._logprobs.append(ScoredToken(pieces[0], 0, None, []))

    def _record(self, token: int, score: Score, offset: int) -> None:
        token_bytes, count = self._tokenizer.token_bytes, self._options.num_logprobs
        top = [(token_bytes(other), value) for other, value in score.top[:count]]
        self._logprobs.append(ScoredToken(token_bytes(token), offset, score.logprob, top))


@dataclass
class Generation:
    """A request that has passed every check. Run it once, with `stream` or `whole`."""

    model: ServedModel
    caller: Caller
    prompts: list[Prompt]
    samplings: list[SamplerSettings]
    """One for each prompt."""
    n: int
    """Choice `i` continues prompt `i // n`."""
    options: OutputOptions
    processors: LogitsProcessors | None
    beams: BeamSearch | None
    new_choice: Callable[[int, Prompt, SamplerSettings, OutputOptions, Tokenizer], Choice]

    def __post_init__(self) -> None:
        self.usage = Usage(sum(len(prompt.token_ids) for prompt in self.prompts))
        self.num_choices = len(self.prompts) * self.n
        self._choices: list[Choice] = []

    def stream(self, reservation: Reservation) -> AsyncGenerator[list[ChoiceUpdate]]:
        """Batches of what is new. Closing the generator cancels the rest.

        The first batch, usually empty, comes as soon as the request has been accepted.
        """
        return (self._search if self.beams else self._sample)(reservation, Choice.take)

    async def whole(self, reservation: Reservation) -> Iterator[ChoiceUpdate]:
        """One update for each choice, in order. Each stays packed until it is read."""
        batches = (self._search if self.beams else self._sample)(reservation, Choice.pack)
        async with aclosing(batches):
            async for sizes in batches:
                await reservation.grow(sum(sizes))
        return map(Choice.unpack, self._choices)

    async def _sample(
        self, reservation: Reservation, read: Callable[[Choice], Read]
    ) -> AsyncGenerator[list[Read]]:
        async with self._open(reservation) as (stream, prompts):
            choices, metrics = self._choices, stream.metrics

            def sequence_of(choice: Choice) -> tuple[int, Submit]:
                return choice.index, choice.adapt(self._submit_for(choice.index, prompts))

            await stream.submit(sequence_of(choice) for choice in choices if choice.needs_model)
            empty = [choice for choice in choices if not choice.needs_model]
            for choice in empty:
                choice.finish("length")
                metrics.finish("length")
            yield list(map(read, empty))

            uncounted = set(range(0, len(choices), self.n))  # Cache hits count once a prompt.
            async for batch in stream:
                changed: dict[Choice, None] = {}
                for rows in batch:
                    choice = choices[rows.sequence.index]
                    before = choice.completion_tokens
                    choice.advance(rows)
                    metrics.add_tokens(choice.index, choice.completion_tokens - before)
                    changed[choice] = None
                    if not (choice.finish_reason or choice.restarts):
                        continue
                    stream.cancel(rows.sequence)
                    if choice.index in uncounted:
                        uncounted.remove(choice.index)
                        self.usage.cached_tokens += rows.sequence.cached_tokens
                    if choice.finish_reason:
                        metrics.finish(choice.finish_reason)
                    else:
                        await stream.submit([sequence_of(choice)])
                yield list(map(read, changed))

    async def _search(
        self, reservation: Reservation, read: Callable[[Choice], Read]
    ) -> AsyncGenerator[list[Read]]:
        """One prompt at a time."""
        assert self.beams is not None
        async with self._open(reservation) as (stream, prompts):
            for first in range(0, self.num_choices, self.n):
                searcher = BeamSearcher(stream, self._submit_for(first, prompts), self.beams)
                await searcher.start()
                if not first:
                    yield []
                choices = self._choices[first : first + self.n]
                for choice, beam in zip(choices, await searcher.best(), strict=False):
                    for token, score in zip(beam.tokens, beam.scores, strict=True):
                        choice.add(token, score)
                    if not (reason := choice.finish_reason):
                        choice.finish(reason := "length")
                    stream.metrics.add_tokens(choice.index, choice.completion_tokens)
                    stream.metrics.finish(reason)
                    yield [read(choice)]
                self.usage.cached_tokens += searcher.cached_tokens

    @asynccontextmanager
    async def _open(
        self, reservation: Reservation
    ) -> AsyncIterator[tuple[RequestStream, list[Prompt]]]:
        """Creates the choices, and decodes the prompts' media, once there is memory for them."""
        options, prompts, caller = self.options, self.prompts, self.caller
        tokens = self.usage.prompt_tokens * self.n
        token_bytes = _ECHOED_TOKEN_BYTES * options.echo + 8 * (1 + options.num_prompt_logprobs)
        stream = RequestStream(
            self.model.engine,
            caller,
            Task.GENERATE,
            self.usage,
            outputs=self.num_choices,
            reservation=reservation,
            nbytes=token_bytes * tokens,
        )
        async with AsyncExitStack() as media, stream:
            if prompts[0].media_bytes:
                copies = self.beams.width if self.beams else self.n
                decoding = self.model.pixels.decoded(prompts, copies, caller.tenant)
                async with caller.in_time():
                    prompts = await media.enter_async_context(decoding)
            self._choices = await offload(options.echo * tokens, self._create_choices)
            yield stream, prompts

    def _create_choices(self) -> list[Choice]:
        n, options, tokenizer = self.n, self.options, self.model.tokenizer
        return [
            self.new_choice(
                index, self.prompts[index // n], self.samplings[index // n], options, tokenizer
            )
            for index in range(self.num_choices)
        ]

    def _submit_for(self, choice: int, prompts: list[Prompt]) -> Submit:
        number, sample = divmod(choice, self.n)
        prompt, sampling, processors = prompts[number], self.samplings[number], self.processors
        length = len(prompt.token_ids)
        if sample:  # Not seed + sample, or requests with neighbouring seeds would share choices.
            digest = hashlib.sha256(b"%d %d" % (sampling.seed, sample)).digest()
            sampling = replace(sampling, seed=int.from_bytes(digest[:8], signed=True))
        if processors:
            is_text = all(media.embeddings is None for media in prompt.media)
            processors = replace(processors, prompt_length=length, prompt_is_text=is_text)
        return Submit(
            np.array(prompt.token_ids, np.int32),
            length - 1,
            sampling,
            processors,
            media=prompt.media,
            position_offsets=prompt.position_offsets,
        )
