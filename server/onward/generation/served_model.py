"""A model as callers see it, with no HTTP: its name, its engine, and checked prompts."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from onward.engine.engine import Engine
from onward.errors import ContextError, RequestError, UnknownModelError
from onward.inputs.chat_template import image_order
from onward.inputs.pixel_budget import PixelBudget
from onward.inputs.prompt import Prompt
from onward.inputs.prompt_images import ImageLink, ImageReader, PlannedImage
from onward.inputs.tokenizer import NO_FRAME, Tokenizer
from onward.offload import offload, size_of
from onward.structured.chat_format import ChatFormat, with_thinking_switch
from onward.structured.grammar.compiler import GrammarCompiler

_ALWAYS_TOKENIZED_CHARACTERS = 1 << 20


class Chat(NamedTuple):
    """What the chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    kwargs: dict[str, Any] | None = None
    new_turn: bool = True
    continue_turn: bool = False
    add_special_tokens: bool = False
    images: Sequence[ImageLink] = ()
    """The messages' contents refer to them with `image_mark`."""
    reasoning_effort: str | None = None
    """OpenAI's level, of which "none" turns thinking off."""


class ServedModel:
    def __init__(
        self,
        name: str,
        engine: Engine,
        tokenizer: Tokenizer | None,
        tool_format: str | None = None,
        images: ImageReader | None = None,
        pixels: PixelBudget | None = None,
    ) -> None:
        self.name, self.engine, self.metrics = name, engine, engine.metrics
        self._text = None
        if tokenizer:
            self._text = tokenizer, ChatFormat(tokenizer.chat_template, tool_format)
        self.grammars = GrammarCompiler()
        self._images, self.pixels = images, pixels or PixelBudget(may_refuse=False)

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises RequestError if the model has none, as does `chat_format`."""
        return self._require_text()[0]

    @property
    def chat_format(self) -> ChatFormat:
        return self._require_text()[1]

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.name:
            message = f"the model {name!r:.100} does not exist; this server has {self.name!r}"
            raise UnknownModelError(message, "model")

    async def encode(
        self,
        prompts: Sequence[str | list[int]],
        *,
        add_special_tokens: bool = True,
        must_fit: bool = True,
        keep_last: int | None = None,
    ) -> list[Prompt]:
        """With `must_fit`, raises RequestError unless the model can read every prompt.

        A prompt with more tokens than `keep_last` loses its start.
        """

        def encode(prompt: str | list[int]) -> Prompt:
            if not isinstance(prompt, str):
                kept = prompt[-keep_last:] if keep_last else prompt
                return Prompt(self._check_prompt(kept, "prompt"))
            if keep_last:
                return self._encode_ending(prompt, "prompt", add_special_tokens, keep_last)
            return self._encode(prompt, "prompt", add_special_tokens, must_fit)

        return await offload(sum(map(len, prompts)), lambda: list(map(encode, prompts)))

    async def encode_chat(
        self, chat: Chat, scope: str = "", *, must_fit: bool = True, keep_last: int | None = None
    ) -> Prompt:
        """Its images are not decoded yet. With a `scope`, the tokens of its turns are kept."""
        reader, images = self._images, list[PlannedImage]()
        if chat.images:
            if reader is None:
                message = f"image_url is not supported: {self.name} takes no images"
                raise RequestError(message, "messages")
            images = await reader.read(chat.images)

        def encode() -> Prompt:
            messages, tools = self.chat_format.adapt(chat.messages, chat.tools)
            text = self.tokenizer.chat_template.render(
                messages,
                tools,
                with_thinking_switch(chat.kwargs or {}, chat.reasoning_effort),
                new_turn=chat.new_turn,
                continue_turn=chat.continue_turn,
            )
            if not (reader and images):
                if keep_last:
                    return self._encode_ending(text, "messages", chat.add_special_tokens, keep_last)
                return self._encode(text, "messages", chat.add_special_tokens, must_fit, scope)
            ordered = [images[index] for index in image_order(messages)]
            text = reader.spell_out(text, ordered)
            short = self._encode(text, "messages", chat.add_special_tokens, False, scope)
            prompt = reader.place(short, ordered)
            if keep_last and len(prompt.token_ids) > keep_last:
                message = "a prompt with images cannot be truncated"
                raise RequestError(message, "truncate_prompt_tokens")
            if must_fit:
                self._check_prompt(prompt.token_ids, "messages")
            return prompt

        size = size_of([chat.messages, chat.tools, chat.kwargs])
        return await offload(size, encode, inline=not images)

    def check_token_ids(self, token_ids: Collection[int], param: str) -> None:
        vocab_size = self.engine.limits().vocab_size
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
            raise RequestError(f"token ids must be from 0 to {vocab_size - 1}", param)

    def _require_text(self) -> tuple[Tokenizer, ChatFormat]:
        if self._text is None:
            gives = self.engine.limits().task
            raise RequestError(f"this model gives {gives}, and has no tokenizer for this request")
        return self._text

    def _encode(
        self, text: str, param: str, add_special_tokens: bool, must_fit: bool, scope: str = ""
    ) -> Prompt:
        context = self.engine.limits().max_model_len
        is_exempt = not must_fit and len(text) <= _ALWAYS_TOKENIZED_CHARACTERS
        if not is_exempt and len(self.tokenizer.opening(text, context, param)) < len(text):
            raise ContextError(context, f"the prompt has {len(text)} characters", param)
        if scope and not add_special_tokens:
            token_ids = self.tokenizer.encode_chat(text, scope)
        else:
            token_ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return Prompt(self._check_prompt(token_ids, param) if must_fit else token_ids, text)

    def _encode_ending(self, text: str, param: str, add_special_tokens: bool, keep: int) -> Prompt:
        """The special tokens around a text stay, as in transformers' truncation from the left."""
        tokenizer, context = self.tokenizer, self.engine.limits().max_model_len
        frame = tokenizer.single_frame if add_special_tokens else NO_FRAME
        [own] = tokenizer.encode_each([tokenizer.ending(text, context, param)])
        kept = own[max(len(own) + frame.size - keep, 0) :]
        token_ids = self._check_prompt(frame.around(kept, [])[-keep:], param)
        return Prompt(token_ids, text if len(kept) == len(own) else tokenizer.decode(kept))

    def _check_prompt(self, token_ids: list[int], param: str) -> list[int]:
        context = self.engine.limits().max_model_len
        if not token_ids:
            raise RequestError("the prompt is empty", param)
        if len(token_ids) > context:
            raise ContextError(context, f"the prompt has {len(token_ids)}", param)
        self.check_token_ids(token_ids, param)
        return token_ids
