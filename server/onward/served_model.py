"""A model as callers see it, with no HTTP: its name, its engine, and checked prompts."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from onward.engine import Engine
from onward.errors import ContextError, RequestError, UnknownModelError
from onward.generation import Prompt
from onward.offload import offload
from onward.text.dialect import Dialect
from onward.text.grammar.compiler import GrammarCompiler
from onward.text.tokenizer import Tokenizer


class Chat(NamedTuple):
    """What the chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    kwargs: dict[str, Any] | None = None
    new_turn: bool = True
    continue_turn: bool = False
    add_special_tokens: bool = False


class ServedModel:
    def __init__(
        self, name: str, engine: Engine, tokenizer: Tokenizer, tool_format: str | None = None
    ) -> None:
        self.name, self.engine, self.tokenizer = name, engine, tokenizer
        self.metrics = engine.metrics
        self.dialect = Dialect(tokenizer.chat_template, tool_format)
        self.grammars = GrammarCompiler()

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.name:
            message = f"the model {name!r:.100} does not exist; this server has {self.name!r}"
            raise UnknownModelError(message, "model")

    async def encode(
        self, prompts: Sequence[str | list[int]], *, add_special_tokens: bool = True
    ) -> list[Prompt]:
        """Raises RequestError unless the model can read every prompt."""

        def encode(prompt: str | list[int]) -> Prompt:
            if not isinstance(prompt, str):
                return Prompt(self._check_prompt(prompt, "prompt"))
            self._check_characters(len(prompt), "prompt")
            token_ids = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            return Prompt(self._check_prompt(token_ids, "prompt"), prompt)

        return await offload(sum(map(len, prompts)), lambda: list(map(encode, prompts)))

    async def encode_chat(self, chat: Chat, *, must_fit: bool = True) -> Prompt:
        def encode() -> Prompt:
            text = self.tokenizer.chat_template.render(
                *self.dialect.adapt(chat.messages, chat.tools),
                chat.kwargs,
                new_turn=chat.new_turn,
                continue_turn=chat.continue_turn,
            )
            if must_fit:
                self._check_characters(len(text), "messages")
            token_ids = self.tokenizer.encode(text, add_special_tokens=chat.add_special_tokens)
            if must_fit:
                self._check_prompt(token_ids, "messages")
            return Prompt(token_ids, text)

        if must_fit:
            self._check_characters(sum(len(m["content"]) for m in chat.messages), "messages")
        return await offload(len(str(chat)), encode)

    def check_token_ids(self, token_ids: Collection[int], param: str) -> None:
        vocab_size = self.engine.limits().vocab_size
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
            raise RequestError(f"token ids must be from 0 to {vocab_size - 1}", param)

    def _check_characters(self, characters: int, param: str) -> None:
        """Refuses a text that cannot fit, without the time and memory of tokenizing it."""
        context = self.engine.limits().max_model_len
        if characters > context * self.tokenizer.longest_token:
            raise ContextError(context, f"the prompt has {characters} characters", param)

    def _check_prompt(self, token_ids: list[int], param: str) -> list[int]:
        context = self.engine.limits().max_model_len
        if not token_ids:
            raise RequestError("the prompt is empty", param)
        if len(token_ids) > context:
            raise ContextError(context, f"the prompt has {len(token_ids)}", param)
        self.check_token_ids(token_ids, param)
        return token_ids
