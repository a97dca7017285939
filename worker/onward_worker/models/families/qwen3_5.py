"""Qwen3.5's text: Qwen3 with linear attention in most layers, and a gate on the others' output."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from onward_worker.kernels.ops import MAX_TAPS, DeltaShape
from onward_worker.layers.attention import Mixer
from onward_worker.layers.hybrid import GatedAttention, GatedDeltaNet
from onward_worker.models.decoder import Decoder
from onward_worker.models.families.qwen3 import Qwen3Config
from onward_worker.weights.params import WeightRegistry


class Qwen35Config(Qwen3Config):
    rotates_in_part = True

    head_dim: PositiveInt = 256
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: int = Field(128, gt=0, le=512)
    linear_value_head_dim: int = Field(128, gt=0, le=512)
    linear_conv_kernel_dim: int = Field(4, gt=0, le=MAX_TAPS)

    def is_linear(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.layer_types[layer] == "linear_attention"

    @property
    def delta_shape(self) -> DeltaShape:
        heads = (self.linear_num_key_heads, self.linear_num_value_heads)
        sizes = (self.linear_key_head_dim, self.linear_value_head_dim)
        return DeltaShape(*heads, *sizes, self.linear_conv_kernel_dim)

    @property
    def state_shape(self) -> tuple[int, int]:
        layers = sum(map(self.is_linear, range(self.num_hidden_layers)))
        return layers, self.delta_shape.state_floats

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A text token's time, height and width are all its position: plain RoPE."""
        fields = super().normalise({"partial_rotary_factor": 0.25} | fields)
        return fields | {"rope_parameters": fields["rope_parameters"] | {"mrope_section": None}}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types needs an entry for each layer")
        if not self.kv_layers:
            raise ValueError("layer_types has no full_attention layer")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        return self


class Qwen35(Decoder):
    architectures = ("Qwen3_5",)
    config_class = Qwen35Config
    config: Qwen35Config
    norm_offset = 1.0

    @property
    def state_shape(self) -> tuple[int, int]:
        own = [layer.mixer.shape for layer in self.layers if isinstance(layer.mixer, GatedDeltaNet)]
        return len(own), own[0].state_floats if own else 0

    def load_mixer(self, weights: WeightRegistry, layer: str, index: int) -> Mixer:
        config = self.config
        if config.is_linear(index):
            sizes = (config.hidden_size, config.delta_shape, config.rms_norm_eps)
            return GatedDeltaNet(weights, f"{layer}.linear_attn", *sizes)
        style = config.attention(index)
        rope = self.get_rope(style.rope, style.head_dim)
        return GatedAttention(weights, f"{layer}.self_attn", style, rope, self.norm_offset)
