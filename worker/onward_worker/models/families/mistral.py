"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from onward_worker.models.config import WindowedConfig
from onward_worker.models.decoder import Decoder


class MistralConfig(WindowedConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072


class Mistral(Decoder):
    architectures = ("Mistral", "Ministral")
    config_class = MistralConfig
