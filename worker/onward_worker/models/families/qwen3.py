"""Qwen3: Llama with a norm on each query and key head."""

from pydantic import PositiveInt

from onward_worker.layers.attention import AttentionStyle
from onward_worker.models.decoder import Decoder
from onward_worker.models.families.qwen2 import QwenConfig


class Qwen3Config(QwenConfig):
    def attention(self, layer: int) -> AttentionStyle:
        return super().attention(layer)._replace(head_norm_eps=self.rms_norm_eps)


class _DenseConfig(Qwen3Config):
    head_dim: PositiveInt | None = 128


class Qwen3(Decoder):
    architectures = ("Qwen3",)
    config_class = _DenseConfig
