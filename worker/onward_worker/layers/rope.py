"""Rotary position embeddings."""

import math
from typing import Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor

from onward_protocol.errors import OnwardError


class RopeConfig(BaseModel, frozen=True):
    rope_type: Literal["default", "linear", "llama3", "yarn", "mrope", "per_frequency"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(10_000.0, gt=1.0)
    partial_rotary_factor: float = Field(1.0, gt=0.0, le=1.0)
    factor: PositiveFloat = 1.0
    factors: tuple[PositiveFloat, ...] = ()
    """One for each frequency, which is how a GGUF file has Llama 3's scaling."""
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: None = None
    mrope_section: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """How many frequencies follow an image's time, height and width."""

    def rotated(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)


class RotaryEmbedding:
    def __init__(
        self, config: RopeConfig, head_dim: int, positions: int, device: torch.device
    ) -> None:
        self.table = cos_sin_table(config, config.rotated(head_dim), positions).to(device)
        self.axes: Tensor | None = None
        """For each column of the table."""
        if config.mrope_section:
            axes = [axis for axis, count in enumerate(config.mrope_section) for _ in range(count)]
            if 2 * len(axes) != self.table.shape[1]:
                raise OnwardError("mrope_section does not add up to half of the rotated head_dim")
            self.axes = torch.tensor(axes * 2, dtype=torch.int32, device=device)


def cos_sin_table(config: RopeConfig, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim]: each position's cosines, then its sines."""
    frequencies = 1 / config.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    length = 1.0
    if config.rope_type == "linear":
        frequencies = frequencies / config.factor
    elif config.rope_type == "per_frequency":
        if len(config.factors) != len(frequencies):
            raise OnwardError("RoPE needs as many factors as half of the rotated head_dim")
        frequencies = frequencies / torch.tensor(config.factors)
    elif config.rope_type == "llama3":
        # Low frequencies are stretched, high ones kept, and those between are blended.
        turns = config.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor)
        frequencies = torch.lerp(frequencies / config.factor, frequencies, kept.clamp(0, 1))
    elif config.rope_type == "yarn":
        frequencies = torch.lerp(frequencies, frequencies / config.factor, _ramp(config, head_dim))
        length = config.attention_factor or 1 + 0.1 * math.log(max(config.factor, 1))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(length)


def _ramp(config: RopeConfig, head_dim: int) -> Tensor:
    """How much of YaRN's stretch each frequency gets: 0 above `beta_fast` turns, 1 below slow."""
    context = config.original_max_position_embeddings
    low, high = (
        head_dim / 2 * math.log(context / (2 * math.pi * turns), config.rope_theta)
        for turns in (config.beta_fast, config.beta_slow)
    )
    if config.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return ((torch.arange(head_dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)
