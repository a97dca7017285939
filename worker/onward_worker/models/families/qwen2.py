"""Qwen2: Llama with biases on queries, keys and values."""

from typing import Literal

from pydantic import PositiveInt

from onward_worker.layers.attention import AttentionStyle
from onward_worker.models.config import DecoderConfig
from onward_worker.models.decoder import Decoder


class QwenConfig(DecoderConfig):
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: Literal[False] = False
    dual_chunk_attention_config: None = None


class Qwen2Config(QwenConfig):
    def attention(self, layer: int) -> AttentionStyle:
        return super().attention(layer)._replace(qkv_bias=True, out_bias=False)


class Qwen2(Decoder):
    architectures = ("Qwen2",)
    config_class = Qwen2Config
