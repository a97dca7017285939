"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored transposed."""

import re
from typing import Any, Literal

import torch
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
from onward_worker.weights.checkpoint import Checkpoint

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


class _AsLlama(Checkpoint):
    """The stored tensors, with the names and shapes that `Decoder` asks for."""

    def __init__(self, stored: Checkpoint) -> None:
        super().__init__(stored.device, stored.dtype)
        self.bits, self.ranks, self.packed = stored.bits, stored.ranks, stored.packed
        self.shapes, self._stored = stored.shapes, stored
        self._root = "" if "wte.weight" in stored else "transformer."

    def _read_whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        for usual, own in _STORED_NAMES.items():
            name = name.replace(usual, own)
        if not name.startswith("h."):
            return self._stored.read(name if "lm_head" in name else self._root + name, *shape)
        outputs, *inputs = map(Shard.of, shape)
        if joined := re.search(r"self_attn\.(.)_proj", name):
            third = "qkv".index(joined[1])
            name = name.replace(joined[0], "attn.c_attn")
            outputs = Shard(3, third, third + 1).times(outputs.total)
        return self._stored.read(self._root + name, *inputs, outputs).t()


class GPT2(Decoder):
    architectures = ("GPT2", "GPT2LMHead")
    config_class = GPT2Config
    config: GPT2Config

    @classmethod
    def leaves_to_transformers(cls, fields: dict[str, Any]) -> bool:
        return str(fields.get("activation_function", "gelu_new")) not in ACTIVATIONS

    def __init__(self, config: GPT2Config, checkpoint: Checkpoint, max_model_len: int) -> None:
        if max_model_len > (most := config.max_position_embeddings):  # As another model's draft.
            raise OnwardError(f"GPT-2 has {most} positions: lower --max-model-len to that")
        super().__init__(config, checkpoint := _AsLlama(checkpoint), max_model_len)
        table = checkpoint.read("wpe.weight", config.max_position_embeddings, config.hidden_size)
        self._positions = ops.pack_weight(table.clone(), None, False, torch.float32)

    def load_norm(self, checkpoint: Checkpoint, name: str) -> LayerNorm:
        return LayerNorm(checkpoint, name, self.config.hidden_size, self.config.layer_norm_epsilon)

    def load_mixer(self, checkpoint: Checkpoint, layer: str, index: int) -> Attention:
        return Attention(checkpoint, f"{layer}.self_attn", self.config.attention(index), None)

    def load_mlp(self, checkpoint: Checkpoint, layer: str, index: int) -> nn.Module:
        width, activation = self.config.hidden_size, self.config.hidden_act
        inner = checkpoint.ranks.tensor.part(self.config.intermediate_size)
        return nn.Sequential(
            Linear(checkpoint, width, {f"{layer}.mlp.c_fc": inner}, "down", True, activation),
            Linear(checkpoint, inner, {f"{layer}.mlp.c_proj": width}, "down", True),
        )

    def load_head(self, checkpoint: Checkpoint) -> None:
        super().load_head(_AsLlama(checkpoint))

    def embed_positions(self, context: Context) -> Tensor:
        return ops.embed(self._positions, context.attention.positions)
