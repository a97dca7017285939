"""Gemma 3's text: norms on both sides of each block, and windows with a RoPE of their own."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from onward_worker.layers.attention import AttentionStyle
from onward_worker.layers.dense import ActivationName, Norm
from onward_worker.layers.rope import RopeConfig
from onward_worker.models.config import ModelConfig, Scales, WindowedConfig
from onward_worker.models.decoder import Decoder, DecoderLayer
from onward_worker.weights.params import WeightRegistry


class Gemma3Config(WindowedConfig):
    """The checkpoints that also take images leave out every field that has its default."""

    vocab_size: PositiveInt = 262_208
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131_072
    tie_word_embeddings: bool = True
    hidden_act: ActivationName = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: PositiveInt = 6
    local_rope_parameters: RopeConfig
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @property
    def scales(self) -> Scales:
        return Scales(embedding=self.hidden_size**0.5)

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.sliding_window_pattern != 0
        return super().slides(layer)

    def attention(self, layer: int) -> AttentionStyle:
        rope = self.local_rope_parameters if self.slides(layer) else self.rope_parameters
        style, scale = super().attention(layer), self.query_pre_attn_scalar**-0.5
        return style._replace(rope=rope, scale=scale, head_norm_eps=self.rms_norm_eps)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = ModelConfig.normalise(fields) | {"text_config": None}
        match fields.get("rope_parameters") or {"full_attention": {}, "sliding_attention": {}}:
            case {"full_attention": dict(full), "sliding_attention": dict(local)}:
                local = {"rope_theta": fields.get("rope_local_base_freq", 1e4)} | local
                ropes = {"rope_parameters": full, "local_rope_parameters": local}
                theta = full.get("rope_theta", fields.get("rope_theta", 1e6))
                return super().normalise(fields | ropes | {"rope_theta": theta})
        raise ValueError("rope_parameters must hold full_attention and sliding_attention")


class _Normed(nn.Module):
    def __init__(self, block: Callable[[Tensor], Tensor], norm: Norm) -> None:
        super().__init__()
        self._block, self._norm = block, norm

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = self._norm(None, self._block(x))
        return normed


class Gemma3(Decoder):
    architectures = ("Gemma3", "Gemma3Text")
    config_class = Gemma3Config
    norm_offset = 1.0
    mlp_norm_name = "pre_feedforward_layernorm"

    def load_layer(self, weights: WeightRegistry, index: int) -> DecoderLayer:
        layer, name = super().load_layer(weights, index), f"{self.root}layers.{index}"
        # What Llama calls post_attention_layernorm, and puts before its MLP, ends attention here.
        after_mixer, after_mlp = (
            self.load_norm(weights, f"{name}.post_{block}_layernorm")
            for block in ("attention", "feedforward")
        )
        layer.mixer.out = _Normed(layer.mixer.out, after_mixer)
        return layer._replace(mlp=_Normed(layer.mlp, after_mlp))
