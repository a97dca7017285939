"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from onward_worker.layers.attention import AttentionStyle
from onward_worker.models.config import DecoderConfig
from onward_worker.models.decoder import Decoder


class MistralConfig(DecoderConfig):
    sliding_window: PositiveInt | None = 4096

    def attention(self, layer: int) -> AttentionStyle:
        return super().attention(layer)._replace(window=self.sliding_window)


class Mistral(Decoder):
    architectures = ("Mistral",)
    config_class = MistralConfig
