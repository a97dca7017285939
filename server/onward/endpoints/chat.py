"""OpenAI's chat completions: the assistant's next message in a conversation."""

from collections.abc import Collection

from onward.endpoints.base import EVENTS, Endpoint
from onward.endpoints.completions_base import (
    ChoicesReply,
    GenerationRequest,
    NumLogprobs,
    describe_prompt_logprobs,
    token_label,
)
from onward.endpoints.conversation import Conversation
from onward.endpoints.reply_schemas import ChatResponse
from onward.endpoints.schema import Json
from onward.errors import RequestError
from onward.generation.events import (
    ChoiceUpdate,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from onward.generation.generation import Generation
from onward.generation.logprobs import ScoredToken
from onward.generation.planning import plan_chat
from onward.generation.served_model import ServedModel


class ChatRequest(GenerationRequest, Conversation):
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._calling: set[int] = set()
        """The choices that have begun a call. Their content is left out where it is empty."""

    def _content(self, update: ChoiceUpdate) -> Json:
        fields: Json = {"content": ""}
        for event in update.content:
            if isinstance(event, TextDelta):
                fields["content"] = event.text
            elif isinstance(event, ReasoningDelta):
                fields["reasoning"] = event.text
            else:
                self._calling.add(update.choice)
                calls = fields.setdefault("tool_calls", [])
                add_tool_call(calls, event, streamed=self._stream_options is not None)
        if not fields["content"] and update.choice in self._calling:
            del fields["content"]
        if self._stream_options:
            return {"delta": fields}
        return {"message": {"role": "assistant", "content": None, "refusal": None} | fields}

    def _logprobs(self, tokens: Collection[ScoredToken]) -> Json:
        content = (
            _logprob(scored.token, scored.logprob)
            | {"top_logprobs": [_logprob(*other) for other in scored.top]}
            for scored in tokens
        )
        return {"content": content, "refusal": None}

    def _extras(self, first: ChoiceUpdate | None) -> Json:
        [prompt] = self.generation.prompts
        token_ids = {"prompt_token_ids": prompt.token_ids} if self._with_token_ids else {}
        return token_ids | (describe_prompt_logprobs(first) if first else {})

    def _openers(self) -> list[Json]:
        """OpenAI's client needs choices to appear in order, and at first without logprobs."""
        content = None if self.generation.options.spec.tool_use else ""
        opener: Json = {"delta": {"role": "assistant", "content": content}}
        opener |= {"logprobs": None, "finish_reason": None}
        if self._with_token_ids:
            opener["token_ids"] = []
        return [{"index": index} | opener for index in range(self.generation.n)]


def add_tool_call(
    calls: list[Json], event: ToolCallStart | ToolCallDelta, *, streamed: bool
) -> None:
    """To the `tool_calls` of one update. Only a stream numbers them."""
    index = {"index": event.index} if streamed else {}
    if isinstance(event, ToolCallStart):
        function = {"name": event.name, "arguments": ""}
        calls.append({**index, "id": event.id, "type": "function", "function": function})
    elif calls:  # A call that began in an earlier update can only come first.
        calls[-1]["function"]["arguments"] = event.arguments
    else:
        calls.append({**index, "function": {"arguments": event.arguments}})


def _logprob(token: bytes, logprob: float | None) -> Json:
    return {"token": token_label(token), "logprob": logprob, "bytes": list(token)}


async def chat_reply(model: ServedModel, body: ChatRequest, tenant: str = "") -> ChatReply:
    model.engine.check_room(tenant)  # Before the cost of tokenizing.
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    generation = await plan_chat(
        model,
        body.chat(),
        body.params(body.top_logprobs if body.logprobs else None),
        body.caller(tenant),
        tool_use=body.tool_use(),
        keep_last=body.keep_last(model),
    )
    return ChatReply(body, generation)


CHAT = Endpoint(
    "/v1/chat/completions",
    ChatRequest,
    chat_reply,
    "The next assistant message",
    ChatResponse,
    EVENTS,
)
