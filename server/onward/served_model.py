"""A model as callers see it, with no HTTP: prompts in, text or logits out."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

from onward.choice import Choice, Delta, Generation, Prompt
from onward.engine import Engine
from onward.errors import ContextError, RequestError
from onward.offload import offload
from onward.text.tokenizer import Tokenizer
from onward.ticket import Caller, Job, Ticket
from onward_protocol.arrays import F32
from onward_protocol.requests import Finish

_WINDOW_LOGITS = 1 << 22


class ServedModel:
    def __init__(self, name: str, engine: Engine, tokenizer: Tokenizer) -> None:
        self.name, self.engine, self.tokenizer = name, engine, tokenizer
        self.metrics = engine.metrics

    async def encode(self, prompts: Sequence[str | list[int]]) -> list[Prompt]:
        """Raises RequestError unless the model can read every prompt."""
        return await offload(sum(map(len, prompts)), lambda: [self._encode(p) for p in prompts])

    async def encode_chat(self, messages: list[dict[str, Any]]) -> Prompt:
        def encode() -> list[int]:
            text = self.tokenizer.chat_template.render(messages)
            self._check_characters(len(text), "messages")
            return self.tokenizer.encode(text, add_special_tokens=False)

        characters = len(str(messages))
        self._check_characters(characters, "messages")
        return Prompt(self._check_tokens(await offload(characters, encode), "messages"))

    async def generate(self, generations: Sequence[Generation]) -> AsyncGenerator[Delta]:
        """Closing the generator cancels whatever is still running."""
        running: dict[Ticket, Choice] = {}
        try:
            with self.engine.session(Caller()) as session:
                for index, generation in enumerate(generations):
                    choice = Choice(index, generation, self.tokenizer, self.metrics)
                    if choice.needs_model:
                        prompt, sampling = generation.prompt.token_ids, generation.sampling
                        running[session.submit(Job(prompt, choice.first_row, sampling))] = choice
                    else:
                        yield choice.finish("length")
                while running:
                    for rows in await session.receive():
                        if rows.ticket not in running:
                            continue  # It ended at a stop string while these rows waited.
                        delta = running[rows.ticket].advance(rows)
                        if delta.finish_reason:
                            del running[rows.ticket]
                            session.cancel(rows.ticket)
                        if delta.text or delta.scores or delta.finish_reason:
                            yield delta
        finally:
            self.metrics.finished["abort"].inc(len(running))

    async def logits(self, token_ids: list[int], first_row: int) -> AsyncGenerator[F32]:
        """The row of each position from `first_row`.

        Rows are asked for a window at a time, so that a slow reader holds little memory. The
        prefix cache spares each window the work of those before it.
        """
        window = max(_WINDOW_LOGITS // self.engine.limits().vocab_size, 1)
        self.metrics.prompt_tokens.inc(len(token_ids))
        with self.engine.session(Caller()) as session:
            for start in range(first_row, len(token_ids), window):
                session.submit(Job(token_ids[: start + window], start, None))
                finish: int = Finish.RUNNING
                while finish == Finish.RUNNING:
                    for _, output, span, finish in await session.receive():  # noqa: B007
                        assert output.logits is not None
                        for row in span:
                            yield output.logits[row]

    def _encode(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, str):
            self._check_characters(len(prompt), "prompt")
            return Prompt(self._check_tokens(self.tokenizer.encode(prompt), "prompt"), prompt)
        return Prompt(self._check_tokens(prompt, "prompt"))

    def _check_characters(self, characters: int, param: str) -> None:
        """Refuses a text that cannot fit, without the time and memory of tokenizing it."""
        context = self.engine.limits().max_model_len
        if characters > context * self.tokenizer.longest_token:
            raise ContextError(context, f"the prompt has {characters} characters", param)

    def _check_tokens(self, token_ids: list[int], param: str) -> list[int]:
        limits = self.engine.limits()
        if not token_ids:
            raise RequestError("the prompt is empty", param)
        if len(token_ids) > limits.max_model_len:
            raise ContextError(limits.max_model_len, f"the prompt has {len(token_ids)}", param)
        if min(token_ids) < 0 or max(token_ids) >= limits.vocab_size:
            raise RequestError(f"token ids must be from 0 to {limits.vocab_size - 1}", param)
        return token_ids
