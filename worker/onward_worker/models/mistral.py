"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from onward_worker.models.llama import LlamaConfig


class MistralConfig(LlamaConfig):
    sliding_window: PositiveInt | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window
