"""Granite: Llama with four constant factors."""

from typing import ClassVar

from pydantic import PositiveFloat
from torch import Tensor

from onward_worker.layers.attention import AttentionStyle
from onward_worker.models.config import DecoderConfig, ModelConfig, Scales
from onward_worker.models.decoder import Decoder


class GraniteConfig(DecoderConfig):
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    @property
    def scales(self) -> Scales:
        return Scales(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)

    def attention(self, layer: int) -> AttentionStyle:
        return super().attention(layer)._replace(scale=self.attention_multiplier)


class Granite(Decoder):
    architectures = ("Granite",)
    config_class: ClassVar[type[ModelConfig]] = GraniteConfig

    def embed_inputs(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        """As in transformers, the factor applies to ready embeddings too."""
        return rows * self.config.scales.embedding
