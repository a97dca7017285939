"""What embeddings and reranking share: from texts and pairs to a vector for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onward.endpoints.schema import JSON, Json, TruncatingRequest
from onward.endpoints.unsupported_fields import POOLING
from onward.engine.budget import Reservation
from onward.engine.request import Caller, Usage
from onward.engine.stream import RequestStream
from onward.errors import ContextError, RequestError
from onward.generation.served_model import ServedModel
from onward.inputs.tokenizer import NO_FRAME, Frame
from onward_protocol.arrays import F32Matrix
from onward_protocol.errors import WorkerError
from onward_protocol.limits import Task
from onward_protocol.requests import Submit

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 21
"""In all the inputs of a request. A reranker's query counts once for each document."""
_TEXTS_AT_ONCE = 256


class PoolingRequest(TruncatingRequest):
    unsupported = POOLING

    def inputs(self, model: ServedModel) -> "PoolingInputs":
        return PoolingInputs(model, self.max_prompt_tokens(model.engine.limits().max_model_len))


@dataclass(frozen=True)
class PoolingReply:
    media_type = JSON

    model: ServedModel
    submits: list[Submit]
    caller: Caller

    @cached_property
    def usage(self) -> Usage:
        return Usage(sum(len(submit.prompt) for submit in self.submits))

    async def _vectors(self, reservation: Reservation | None, other_bytes: int = 0) -> F32Matrix:
        """A row for each submit. The reply holds `other_bytes` beside them."""
        engine, count = self.model.engine, len(self.submits)
        pooling = engine.limits().pooling
        assert pooling is not None
        async with RequestStream(
            engine,
            self.caller,
            Task.POOL,
            self.usage,
            outputs=count,
            reservation=reservation,
            nbytes=4 * (pooling.size * count + self.usage.prompt_tokens) + other_bytes,
        ) as stream:
            vectors = np.empty((count, pooling.size), np.float32)
            await stream.submit(enumerate(self.submits))
            async for batch in stream:
                for sequence, output, span, _ in batch:
                    assert output.logits is not None
                    vectors[sequence.index] = output.logits[span.start]
                    stream.metrics.finish()
        if not np.isfinite(vectors).all():
            raise WorkerError("the model produced a vector that is NaN or infinite")
        return vectors

    def _describe(self) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.usage.prompt_tokens)
        return {"model": self.model.name, "usage": usage}


class PoolingInputs:
    """Prepares one request's inputs as the model's authors did.

    Its methods raise RequestError, and may run in any thread.
    """

    def __init__(self, model: ServedModel, max_tokens: int | None) -> None:
        """Inputs are truncated to `max_tokens`."""
        limits = model.engine.limits()
        assert limits.pooling is not None
        self._model, self._preprocessing, self._context = (
            model,
            limits.pooling.text,
            limits.max_model_len,
        )
        self.prompts = {prompt.name: prompt.text for prompt in self._preprocessing.prompts}
        self._max_tokens, self._total = max_tokens, 0

    def singles(
        self,
        inputs: Sequence[str | list[int]],
        param: str,
        prompt_name: str | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[Submit]:
        """Token ids get no prompt. Unless `add_special_tokens` is set, they must be framed."""
        prompt = self._prompt(prompt_name)
        frame = NO_FRAME if add_special_tokens is False else self._model.tokenizer.single_frame
        skipped = 0
        if prompt and self._preprocessing.skips_prompt:
            skipped = len(frame.before) + len(next(self._encode([prompt], param)))
        encoded = self._encode([prompt + text for text in inputs if isinstance(text, str)], param)
        submits = []
        for index, given in enumerate(inputs):
            name = f"{param}[{index}]" if len(inputs) > 1 else param
            if isinstance(given, str):
                tokens = frame.around(next(encoded)[: self._room(frame)], [])
                # A short text can merge with its prompt's last token, which must then be pooled.
                submits.append(self._submit(tokens, min(skipped, len(tokens) - 1), name, param))
                continue
            if prompt_name is not None:
                raise RequestError("prompt_name needs texts, not token ids", "prompt_name")
            if not given:
                raise RequestError(f"{name} is empty", param)
            inner = _inside(frame, given)
            if inner is None and add_special_tokens is None:
                raise self._foreign_ids(name, param)
            self._model.check_token_ids(given, param)
            tokens = frame.around((given if inner is None else inner)[: self._room(frame)], [])
            submits.append(self._submit(tokens, 0, name, param))
        return submits

    def pairs(self, query: str, documents: Sequence[str]) -> list[Submit]:
        tokenizer = self._model.tokenizer
        frame, texts = tokenizer.pair_frame, [query, *documents]
        # Without a frame, callers must write their own, and so need its control tokens.
        if frame.size:
            texts = [tokenizer.chat_template.mark_text(self._cased(text)) for text in texts]
        encoded = self._encode([self._prompt(None) + texts[0], *texts[1:]], "documents")
        whole_query, room, submits = next(encoded), self._room(frame), []
        for index, second in enumerate(encoded):
            first = whole_query
            if room is not None and len(first) + len(second) > room:
                first, second = _trim_longest(first, second, room)
            name = f"the query with documents[{index}]"
            tokens = frame.around(first, second)
            start = frame.second_start(first)
            submits.append(
                self._submit(tokens, start if start < len(tokens) else 0, name, "documents")
            )
        return submits

    def _foreign_ids(self, name: str, param: str) -> RequestError:
        """Another tokenizer's ids would give vectors that look fine and mean nothing."""
        last = self._model.engine.limits().vocab_size - 1
        return RequestError(
            f"{name} has token ids that may be another tokenizer's, since no special tokens of this"
            " model frame them. Send text: in LangChain, set check_embedding_ctx_length=False. If"
            f" they are its own ids, from 0 to {last}, set add_special_tokens to true or false",
            param,
        )

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._preprocessing.default_prompt
        if name not in self.prompts:
            known = ", ".join(self.prompts) or "none"
            message = f"this model has no prompt named {name!r:.100}; it has {known}"
            raise RequestError(message, "prompt_name")
        return self.prompts[name]

    def _cased(self, text: str) -> str:
        return text.lower() if self._preprocessing.lower_case else text

    def _encode(self, texts: list[str], param: str) -> Iterator[list[int]]:
        """Of a text that is far too long, only enough to show that."""
        tokenizer, context = self._model.tokenizer, self._context
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = map(self._cased, texts[start : start + _TEXTS_AT_ONCE])
            yield from tokenizer.encode_each([tokenizer.opening(t, context, param) for t in some])

    def _room(self, frame: Frame) -> int | None:
        if self._max_tokens is not None and self._max_tokens <= frame.size:
            message = f"truncate_prompt_tokens leaves no room beside {frame.size} special tokens"
            raise RequestError(message, "truncate_prompt_tokens")
        return None if self._max_tokens is None else self._max_tokens - frame.size

    def _submit(self, tokens: list[int], second_text: int, name: str, param: str) -> Submit:
        if not tokens:
            raise RequestError(f"{name} is empty", param)
        if len(tokens) > self._context:
            advice = "truncate_prompt_tokens = -1 would cut it to fit"
            raise ContextError(self._context, f"{name} has {len(tokens)} or more; {advice}", param)
        self._total += len(tokens)
        if self._total > MAX_TOKENS:
            raise RequestError(f"the request has over {MAX_TOKENS} tokens in all", param)
        return Submit(np.array(tokens, np.int32), len(tokens) - 1, second_text=second_text)


def _inside(frame: Frame, tokens: list[int]) -> list[int] | None:
    """The text's own tokens, if the frame's special tokens are around them."""
    inner = tokens[len(frame.before) : len(tokens) - len(frame.after)]
    return inner if frame.size and frame.around(inner, []) == tokens else None


def _trim_longest(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """As the tokenizers library does: the shorter text keeps up to half of the room."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return first[:shorter], second[: room - shorter]
    return first[: room - shorter], second[:shorter]


def normalize(vectors: F32Matrix) -> F32Matrix:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    unit: F32Matrix = (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)
    return unit
