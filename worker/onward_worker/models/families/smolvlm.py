"""SmolVLM and Idefics3: Llama, and a SigLIP tower that reads an image in square tiles."""

from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn

from onward_protocol.errors import ProtocolError
from onward_worker.layers.attention import EncoderAttention
from onward_worker.layers.dense import ActivationName, LayerNorm, Linear
from onward_worker.layers.vision import (
    PatchEmbedding,
    VisionBlock,
    VisionEncoder,
    in_groups,
    warm_up,
)
from onward_worker.models.config import DecoderConfig
from onward_worker.models.decoder import Decoder
from onward_worker.weights.params import WeightRegistry

_TOWER = "model.vision_model"
_NORMALISATION = {"image_mean": 0.5, "image_std": 0.5}


class SiglipConfig(BaseModel):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6


class SmolVLMConfig(DecoderConfig):
    """Some checkpoints leave out whatever is Llama's default."""

    takes_images = True

    model_type: Literal["llama", "idefics3", "smolvlm"]
    """Of the decoder, if `text_config` names it."""
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    vision_config: SiglipConfig
    scale_factor: PositiveInt = 2
    """A square of this many patches a side makes one token."""


class SmolVLM(Decoder):
    architectures = ("Idefics3", "SmolVLM")
    config_class = SmolVLMConfig
    config: SmolVLMConfig

    def load_tower(self, weights: WeightRegistry, settings: dict[str, Any]) -> None:
        tower, merged = self.config.vision_config, self.config.scale_factor**2
        width, patch, heads = tower.hidden_size, tower.patch_size, tower.num_attention_heads
        name, side = f"{_TOWER}.embeddings", tower.image_size // patch
        kernel, settings = (width, 3, patch, patch), _NORMALISATION | settings
        self._patches = PatchEmbedding(weights, f"{name}.patch_embedding", kernel, settings, True)
        self._positions = weights.tensor(
            f"{name}.position_embedding.weight",
            *(side * side, width),
            transform=lambda table: table.view(side, side, width),
        )
        blocks = [_block(weights, tower, index) for index in range(tower.num_hidden_layers)]
        norm = LayerNorm(weights, f"{_TOWER}.post_layernorm", width, tower.layer_norm_eps)
        self._encoder = VisionEncoder(weights, blocks, norm, heads, width // heads)
        projection = {"model.connector.modality_projection.proj": self.config.hidden_size}
        self._projection = Linear(weights, merged * width, projection, "down")
        warm_up(weights, self._embed, patch * self.config.scale_factor)

    def embed_image(self, pixels: Tensor) -> Tensor:
        if pixels.shape[:2] != (side := self.config.vision_config.image_size, side):
            raise ProtocolError(f"this model takes images in tiles of {side} by {side} pixels")
        return self._embed(pixels)

    def _embed(self, pixels: Tensor) -> Tensor:
        grid = self._patches(pixels)
        grid += self._positions.value[: len(grid), : len(grid)]
        # With each token's patches side by side, merging them is only a change of shape.
        groups = in_groups(grid, self.config.scale_factor)
        whole = self._encoder.divide([len(grid) ** 2])
        layers = self.config.vision_config.num_hidden_layers
        hidden = self._encoder(groups.flatten(0, 1), [whole] * layers)
        rows: Tensor = self._projection(hidden.view(len(groups), -1))
        return rows


def _block(weights: WeightRegistry, tower: SiglipConfig, index: int) -> VisionBlock:
    name, width = f"{_TOWER}.encoder.layers.{index}", tower.hidden_size
    inner, eps = tower.intermediate_size, tower.layer_norm_eps
    *qkv, out = (f"{name}.self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    up, down = {f"{name}.mlp.fc1": inner}, {f"{name}.mlp.fc2": width}
    return VisionBlock(
        LayerNorm(weights, f"{name}.layer_norm1", width, eps),
        EncoderAttention(weights, qkv, out, width, tower.num_attention_heads),
        LayerNorm(weights, f"{name}.layer_norm2", width, eps),
        nn.Sequential(
            Linear(weights, width, up, "attention", bias=True, activation=tower.hidden_act),
            Linear(weights, inner, down, "down", bias=True),
        ),
    )
