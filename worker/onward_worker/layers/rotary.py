"""Rotary position embeddings."""

import math
from typing import Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor


class RopeConfig(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(1.0, ge=1.0, le=1.0)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


def rotation_table(config: RopeConfig, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim]: each position's cosines, then its sines."""
    frequencies = 1 / config.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if config.rope_type == "linear":
        frequencies = frequencies / config.factor
    elif config.rope_type == "llama3":
        # Slow rotations are stretched, fast ones kept, and those between are blended.
        turns = config.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor)
        frequencies = torch.lerp(frequencies / config.factor, frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
