"""A model as callers see it, with no HTTP: prompts in, text or logits out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar

from onward.choice import Choice, Delta, Generation, Prompt
from onward.engine import Engine, Session
from onward.errors import RequestError
from onward.metrics import Metrics
from onward.text.tokenizer import Tokenizer
from onward_protocol.arrays import F32
from onward_protocol.requests import Finish

_INLINE_CHARACTERS = 4096
"""Shorter texts are tokenized in about a millisecond, too little to be worth a thread."""
_WINDOW_LOGITS = 1 << 22

Result = TypeVar("Result")


class ServedModel:
    def __init__(self, name: str, engine: Engine, tokenizer: Tokenizer) -> None:
        self.name, self.engine, self.tokenizer = name, engine, tokenizer
        self.metrics = Metrics(name, lambda: engine.stats)

    async def encode(self, prompts: Sequence[str | list[int]]) -> list[Prompt]:
        """Raises RequestError unless the model can read every prompt."""
        return await _run(sum(map(len, prompts)), lambda: [self._encode(p) for p in prompts])

    async def encode_chat(self, messages: list[dict[str, Any]]) -> Prompt:
        def encode() -> Prompt:
            text = self.tokenizer.chat_template.render(messages)
            return self._encode(text, "messages", add_special_tokens=False)

        return await _run(len(str(messages)), encode)

    async def generate(self, generations: Sequence[Generation]) -> AsyncGenerator[Delta]:
        """Closing the generator cancels whatever is still running."""
        running: dict[int, Choice] = {}
        try:
            with Session(self.engine) as session:
                for index, generation in enumerate(generations):
                    choice = Choice(index, generation, self.tokenizer, self.metrics)
                    if choice.needs_model:
                        prompt, sampling = generation.prompt.token_ids, generation.sampling
                        running[session.submit(prompt, choice.first_row, sampling)] = choice
                    else:
                        yield choice.finish("length")
                while running:
                    rows = await session.receive()
                    if rows.request_id not in running:
                        continue  # It ended at a stop string while these rows waited.
                    delta = running[rows.request_id].advance(rows)
                    if delta.finish_reason:
                        del running[rows.request_id]
                        self.engine.cancel(rows.request_id)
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
        with Session(self.engine) as session:
            for start in range(first_row, len(token_ids), window):
                session.submit(token_ids[: start + window], start, None)
                finish: int = Finish.RUNNING
                while finish == Finish.RUNNING:
                    _, output, span, finish = await session.receive()
                    assert output.logits is not None
                    for row in span:
                        yield output.logits[row]

    def _encode(
        self, prompt: str | list[int], param: str = "prompt", *, add_special_tokens: bool = True
    ) -> Prompt:
        limits = self.engine.limits()
        limit = f"this model's maximum context length is {limits.max_model_len} tokens"
        text = None
        if isinstance(prompt, str):
            if len(prompt) > limits.max_model_len * self.tokenizer.longest_token:
                raise RequestError(f"{limit}, and the prompt has many more", param)
            text = prompt
            prompt = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if not prompt:
            raise RequestError("the prompt is empty", param)
        if len(prompt) > limits.max_model_len:
            raise RequestError(f"{limit}, and the prompt has {len(prompt)}", param)
        if min(prompt) < 0 or max(prompt) >= limits.vocab_size:
            raise RequestError(f"token ids must be from 0 to {limits.vocab_size - 1}", param)
        return Prompt(prompt, text)


async def _run(size: int, work: Callable[[], Result]) -> Result:
    return work() if size < _INLINE_CHARACTERS else await asyncio.to_thread(work)
