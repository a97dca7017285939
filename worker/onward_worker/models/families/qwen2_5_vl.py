"""Qwen2.5-VL: Qwen2 with three rows of positions, and a tower that attends mostly in windows."""

from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn

from onward_protocol.errors import ProtocolError
from onward_worker.layers.attention import EncoderAttention
from onward_worker.layers.dense import ActivationName, GatedMLP, Linear, RMSNorm
from onward_worker.layers.rope import RopeConfig, cos_sin_table
from onward_worker.layers.vision import (
    PatchEmbedding,
    VisionBlock,
    VisionEncoder,
    in_groups,
    warm_up,
)
from onward_worker.models.decoder import Decoder
from onward_worker.models.families.qwen2 import Qwen2Config
from onward_worker.weights.params import WeightRegistry

_EPS = 1e-6
_ROPE = {"rope_theta": 1e6, "mrope_section": (16, 24, 24)}
_NORMALISATION = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


class AxialRope(BaseModel):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: PositiveFloat = 10_000.0


class Qwen2_5VisionConfig(BaseModel):
    depth: PositiveInt = 32
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    num_heads: PositiveInt = 16
    hidden_act: ActivationName = "silu"
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    window_size: PositiveInt = 112
    fullatt_block_indexes: frozenset[int] = frozenset({7, 15, 23, 31})
    rope_parameters: AxialRope = AxialRope()


class Qwen2_5VLConfig(Qwen2Config):
    takes_images = True

    rms_norm_eps: PositiveFloat = 1e-5
    vision_config: Qwen2_5VisionConfig

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Some versions of transformers tied the embeddings only in `text_config`."""
        flat, text = super().normalise(fields), fields.get("text_config") or {}
        tied = bool(flat.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
        rope = _ROPE | flat["rope_parameters"]
        return flat | {"tie_word_embeddings": tied, "rope_parameters": rope}


class Qwen2_5VL(Decoder):
    architectures = ("Qwen2_5_VL",)
    config_class = Qwen2_5VLConfig
    config: Qwen2_5VLConfig

    def load_tower(self, weights: WeightRegistry, settings: dict[str, Any]) -> None:
        tower = self.config.vision_config
        root = "model.visual" if "model.visual.merger.ln_q.weight" in weights else "visual"
        width, patch, heads = tower.hidden_size, tower.patch_size, tower.num_heads
        kernel = (width, 3, tower.temporal_patch_size, patch, patch)
        settings = _NORMALISATION | settings
        self._patches = PatchEmbedding(weights, f"{root}.patch_embed.proj", kernel, settings)
        blocks = [_block(weights, tower, f"{root}.blocks.{i}") for i in range(tower.depth)]
        norm = RMSNorm(weights, f"{root}.merger.ln_q", width, _EPS)
        self._encoder = VisionEncoder(weights, blocks, norm, heads, width // heads)
        merged, name = width * tower.spatial_merge_size**2, f"{root}.merger.mlp"
        self._merger = nn.Sequential(
            Linear(weights, merged, {f"{name}.0": merged}, "down", bias=True, activation="gelu"),
            Linear(weights, merged, {f"{name}.2": self.config.hidden_size}, "down", bias=True),
        )
        warm_up(weights, self.embed_image, patch * tower.spatial_merge_size)

    def embed_image(self, pixels: Tensor) -> Tensor:
        tower = self.config.vision_config
        merge, unit = tower.spatial_merge_size, tower.spatial_merge_size * tower.patch_size
        if pixels.shape[0] % unit or pixels.shape[1] % unit:
            raise ProtocolError(f"this model takes images whose sides are multiples of {unit}")
        grid = self._patches(pixels)
        rows, columns, _ = grid.shape
        positions = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        positions = in_groups(positions.view(rows, columns, 2), merge)
        down, across = (positions[:, 0] // (tower.window_size // unit * merge)).T
        windows, order = (down * columns + across).sort(stable=True)
        lengths = windows.unique_consecutive(return_counts=True)[1] * merge**2
        local, whole = (self._encoder.divide(n) for n in (lengths.tolist(), [rows * columns]))
        runs = [whole if i in tower.fullatt_block_indexes else local for i in range(tower.depth)]
        angles = _angles(tower, positions[order].flatten(0, 1)).to(pixels.device)
        hidden = self._encoder(in_groups(grid, merge)[order].flatten(0, 1), runs, angles)
        tokens: Tensor = self._merger(hidden.view(len(order), -1))
        return tokens[order.argsort()]


def _angles(tower: Qwen2_5VisionConfig, positions: Tensor) -> Tensor:
    """Half of the frequencies follow a patch's row, and half its column."""
    rope = RopeConfig.model_validate({"rope_theta": tower.rope_parameters.rope_theta})
    half = tower.hidden_size // tower.num_heads // 2
    table = cos_sin_table(rope, half, int(positions.max()) + 1)
    return table[positions].view(len(positions), 2, 2, -1).transpose(1, 2).flatten(1)


def _block(weights: WeightRegistry, tower: Qwen2_5VisionConfig, name: str) -> VisionBlock:
    width, inner, attention = tower.hidden_size, tower.intermediate_size, f"{name}.attn"
    projections = ([f"{attention}.qkv"], f"{attention}.proj")
    return VisionBlock(
        RMSNorm(weights, f"{name}.norm1", width, _EPS),
        EncoderAttention(weights, *projections, width, tower.num_heads, rotates=True),
        RMSNorm(weights, f"{name}.norm2", width, _EPS),
        GatedMLP(weights, f"{name}.mlp", width, inner, tower.hidden_act, bias=True),
    )
