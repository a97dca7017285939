"""The requests of `/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import ClassVar

from onward.endpoints.conversation import Conversation
from onward.endpoints.schema import Items, ModelRequest
from onward.endpoints.unsupported_fields import unless


class TokenizeTextRequest(ModelRequest):
    unsupported: ClassVar = {
        "add_special": "add_special_tokens",
        "with_pieces": "return_token_strs",
        "parse_special": [True],
        "truncate_prompt_tokens": [],
    }

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    unsupported = unless(False, "skip_special_tokens")

    tokens: Items[int]
