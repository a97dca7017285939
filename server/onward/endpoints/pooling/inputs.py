"""Turns texts and pairs into jobs, as the model's authors prepared them."""

from collections.abc import Iterator, Sequence

import numpy as np

from onward.errors import ContextError, RequestError
from onward.generation.served_model import ServedModel
from onward.inputs.tokenizer import NO_FRAME, Frame
from onward_protocol.requests import Submit

MAX_TOKENS = 1 << 21
"""In all the inputs of a request. A reranker's query counts once for each document."""
_TEXTS_AT_ONCE = 256


class Inputs:
    """Of one request. Its methods raise RequestError, and may run in any thread."""

    def __init__(self, model: ServedModel, most_tokens: int | None) -> None:
        """Inputs are cut to `most_tokens`."""
        limits = model.engine.limits()
        assert limits.pooling is not None
        self._model, self._rules, self._context = model, limits.pooling.text, limits.max_model_len
        self.prompts = {prompt.name: prompt.text for prompt in self._rules.prompts}
        self._cut, self._total = most_tokens, 0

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
        if prompt and self._rules.skips_prompt:
            skipped = len(frame.before) + len(next(self._encode([prompt], param)))
        encoded = self._encode([prompt + text for text in inputs if isinstance(text, str)], param)
        jobs = []
        for index, given in enumerate(inputs):
            name = f"{param}[{index}]" if len(inputs) > 1 else param
            if isinstance(given, str):
                tokens = frame.around(next(encoded)[: self._room(frame)], [])
                # A short text can merge with its prompt's last token, which must then be pooled.
                jobs.append(self._job(tokens, min(skipped, len(tokens) - 1), name, param))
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
            jobs.append(self._job(tokens, 0, name, param))
        return jobs

    def pairs(self, query: str, documents: Sequence[str]) -> list[Submit]:
        tokenizer = self._model.tokenizer
        frame, texts = tokenizer.pair_frame, [query, *documents]
        # Without a frame, callers must write their own, and so need its control tokens.
        if frame.size:
            texts = [tokenizer.chat_template.mark_text(self._cased(text)) for text in texts]
        encoded = self._encode([self._prompt(None) + texts[0], *texts[1:]], "documents")
        whole_query, room, jobs = next(encoded), self._room(frame), []
        for index, second in enumerate(encoded):
            first = whole_query
            if room is not None and len(first) + len(second) > room:
                first, second = _trim_longest(first, second, room)
            name = f"the query with documents[{index}]"
            tokens = frame.around(first, second)
            start = frame.second_start(first)
            jobs.append(self._job(tokens, start if start < len(tokens) else 0, name, "documents"))
        return jobs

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
            return self._rules.default_prompt
        if name not in self.prompts:
            known = ", ".join(self.prompts) or "none"
            message = f"this model has no prompt named {name!r:.100}; it has {known}"
            raise RequestError(message, "prompt_name")
        return self.prompts[name]

    def _cased(self, text: str) -> str:
        return text.lower() if self._rules.lower_case else text

    def _encode(self, texts: list[str], param: str) -> Iterator[list[int]]:
        """Of a text that is far too long, only enough to show that."""
        tokenizer, context = self._model.tokenizer, self._context
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = map(self._cased, texts[start : start + _TEXTS_AT_ONCE])
            yield from tokenizer.encode_each([tokenizer.opening(t, context, param) for t in some])

    def _room(self, frame: Frame) -> int | None:
        if self._cut is not None and self._cut <= frame.size:
            message = f"truncate_prompt_tokens leaves no room beside {frame.size} special tokens"
            raise RequestError(message, "truncate_prompt_tokens")
        return None if self._cut is None else self._cut - frame.size

    def _job(self, tokens: list[int], second_text: int, name: str, param: str) -> Submit:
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
