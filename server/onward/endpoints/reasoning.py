"""The fields that turn thinking on or off: OpenAI's, and other APIs' spellings of it."""

from typing import Literal

from onward.endpoints.schema import Schema
from onward.endpoints.unsupported_fields import never, unless
from onward.errors import RequestError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Reasoning(Schema):
    """OpenRouter's."""

    unsupported = never("max_tokens") | unless(False, "exclude")

    effort: Effort | None = None
    enabled: bool | None = None


class Thinking(Schema):
    """Anthropic's and DeepSeek's."""

    unsupported = never("budget_tokens")

    type: Literal["enabled", "adaptive", "disabled"]


class ReasoningRequest(Schema):
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | bool | None = None
    thinking: Thinking | bool | None = None
    think: bool | Effort | None = None
    enable_thinking: bool | None = None

    def effort(self) -> Effort | None:
        reasoning, thinking = self.reasoning, self.thinking
        asked: list[Effort | bool | None] = [
            self.reasoning_effort,
            self.think,
            self.enable_thinking,
            thinking.type != "disabled" if isinstance(thinking, Thinking) else thinking,
        ]
        if isinstance(reasoning, Reasoning):
            asked += [reasoning.effort, reasoning.enabled]
        else:
            asked.append(reasoning)
        if not (thinks := {value not in (False, "none") for value in asked if value is not None}):
            return None
        if len(thinks) > 1:
            raise RequestError("the request turns thinking both on and off", "reasoning_effort")
        level: Effort = "medium" if True in thinks else "none"
        return next((value for value in asked if isinstance(value, str)), level)
