"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored transposed."""

import re
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.layers.attention import Attention, AttentionStyle
from onward_worker.layers.context import Context
from onward_worker.layers.dense import ACTIVATIONS, ActivationName, LayerNorm, Linear
from onward_worker.models.config import DecoderConfig
from onward_worker.models.decoder import Decoder
from onward_worker.weights.checkpoint import TensorSlice
from onward_worker.weights.params import MatrixParam, WeightRegistry

_STORED_NAMES = {
    "model.layers": "h",
    "model.embed_tokens": "wte",
    "model.norm": "ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.o_proj": "attn.c_proj",
}


class GPT2Config(DecoderConfig):
    hidden_size: PositiveInt = Field(validation_alias="n_embd")
    num_hidden_layers: PositiveInt = Field(validation_alias="n_layer")
    num_attention_heads: PositiveInt = Field(validation_alias="n_head")
    max_position_embeddings: PositiveInt = Field(1024, validation_alias="n_positions")
    hidden_act: ActivationName = Field("gelu_new", validation_alias="activation_function")
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        inner = fields.get("n_inner") or 4 * fields.get("n_embd", 0)
        own = {"intermediate_size": inner, "num_key_value_heads": None, "attention_bias": True}
        return super().normalise(fields) | own

    def attention(self, layer: int) -> AttentionStyle:
        scale = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        depth = layer + 1 if self.scale_attn_by_inverse_layer_idx else 1
        return super().attention(layer)._replace(scale=scale / depth)


class GPT2(Decoder):
    architectures = ("GPT2", "GPT2LMHead")
    config_class = GPT2Config
    config: GPT2Config

    @classmethod
    def leaves_to_transformers(cls, fields: dict[str, Any]) -> bool:
        return str(fields.get("activation_function", "gelu_new")) not in ACTIVATIONS

    def __init__(self, config: GPT2Config, weights: WeightRegistry, max_model_len: int) -> None:
        if max_model_len > (most := config.max_position_embeddings):  # As another model's draft.
            raise OnwardError(f"GPT-2 has {most} positions: lower --max-model-len to that")
        super().__init__(config, weights, max_model_len)
        table = TensorSlice.of("wpe.weight", config.max_position_embeddings, config.hidden_size)
        self._positions = weights.add(MatrixParam((table,), "float32"))

    def stored_as(self, part: TensorSlice) -> TensorSlice:
        """`Decoder` declares Llama's names, with separate queries, keys and values."""
        name, root = part.name, "" if "wte.weight" in self.weights else "transformer."
        for usual, own in _STORED_NAMES.items():
            name = name.replace(usual, own)
        if not name.startswith("h."):
            return part._replace(name=name if "lm_head" in name else root + name)
        [outputs], *inputs = part.shards
        if fused := re.search(r"self_attn\.(.)_proj", name):
            name = name.replace(fused[0], "attn.c_attn")
            skip = "qkv".index(fused[1]) * outputs.total
            outputs = Shard(3 * outputs.total, skip + outputs.start, skip + outputs.stop)
        return TensorSlice.of(root + name, *inputs, outputs, transposed=True)

    def load_norm(self, weights: WeightRegistry, name: str) -> LayerNorm:
        return LayerNorm(weights, name, self.config.hidden_size, self.config.layer_norm_epsilon)

    def load_mixer(self, weights: WeightRegistry, layer: str, index: int) -> Attention:
        return Attention(weights, f"{layer}.self_attn", self.config.attention(index), None)

    def load_mlp(self, weights: WeightRegistry, layer: str, index: int) -> nn.Module:
        width, activation = self.config.hidden_size, self.config.hidden_act
        inner = weights.ranks.tensor.part(self.config.intermediate_size)
        return nn.Sequential(
            Linear(weights, width, {f"{layer}.mlp.c_fc": inner}, "down", True, activation),
            Linear(weights, inner, {f"{layer}.mlp.c_proj": width}, "down", True),
        )

    def embed_positions(self, context: Context) -> Tensor:
        return ops.embed(self._positions.value, context.attention.positions)
