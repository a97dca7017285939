"""Requests for images, in OpenAI's shape, and what they mean to the served pipeline."""

import math
import secrets
from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field

from onward.endpoints.schema import QueuedRequest
from onward.endpoints.unsupported_fields import IMAGES
from onward.errors import RequestError
from onward.inputs.images.processors import Size
from onward_protocol.diffusion import DiffusionParams
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import MAX_DENOISING_STEPS, MAX_SIDE, DiffusionInfo

MAX_IMAGES = 10
MAX_PROMPT_CHARACTERS = 32_000
SEEDS = 2**63
_TRUE_CFG_SCALE = 4.0


class ImageRequest(QueuedRequest):
    """A field that is None takes the pipeline's default."""

    unsupported = IMAGES

    prompt: str = Field(min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    negative_prompt: str = Field("", max_length=MAX_PROMPT_CHARACTERS)
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    size: str = Field("auto", pattern="^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    steps: int | None = Field(None, ge=1, le=MAX_DENOISING_STEPS)
    guidance: float | None = Field(None, ge=0, le=100)
    true_cfg_scale: float | None = Field(None, ge=0, le=100)
    seed: int = Field(-1, ge=-1, lt=SEEDS)
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False

    def diffusion_params(
        self, diffusion_info: DiffusionInfo, original: Size | None = None
    ) -> DiffusionParams:
        """Of the first image. Raises RequestError for whatever the pipeline cannot do."""
        if self.output_format == "png" and self.output_compression < 100:
            raise RequestError("output_compression is for jpeg and webp", "output_compression")
        width, height = self._size(diffusion_info, original)
        seed = self.seed if self.seed >= 0 else secrets.randbits(32)  # Torch reads no more bits.
        tokens, steps = (
            diffusion_info.tokens(width, height),
            self.steps or diffusion_info.default_steps,
        )
        if steps > diffusion_info.max_steps:
            raise RequestError(f"this model takes up to {diffusion_info.max_steps} steps", "steps")
        diffusion_params = DiffusionParams(self.prompt.encode(), width, height, tokens, seed, steps)
        return self._guide(diffusion_info, diffusion_params)

    def _size(self, diffusion_info: DiffusionInfo, original: Size | None) -> Size:
        if self.size == "auto":
            return _fit(
                diffusion_info,
                *(original or (diffusion_info.default_side, diffusion_info.default_side)),
            )
        width, height = map(int, self.size.split("x"))
        try:
            diffusion_info.check_size(width, height)
        except ProtocolError as error:
            raise RequestError(str(error), "size") from None
        return width, height

    def _guide(
        self, diffusion_info: DiffusionInfo, diffusion_params: DiffusionParams
    ) -> DiffusionParams:
        guidance = diffusion_info.default_guidance if self.guidance is None else self.guidance
        scale, source = self.true_cfg_scale, "true_cfg_scale"
        if diffusion_info.guidance_is_cfg:
            if scale is not None:
                raise RequestError(
                    f"{diffusion_info.pipeline} has no {source}: use guidance", source
                )
            scale, source = guidance, "guidance"
        elif guidance > 1 and not diffusion_info.default_guidance:
            message = "this model takes no guidance: use true_cfg_scale, or a negative_prompt"
            raise RequestError(message, "guidance")
        elif scale is None:
            scale = _TRUE_CFG_SCALE if self.negative_prompt else 1
        if self.negative_prompt and scale <= 1:
            raise RequestError(f"negative_prompt needs a {source} above 1", "negative_prompt")
        negative = self.negative_prompt.encode() if scale > 1 else None
        return replace(
            diffusion_params, guidance=guidance, negative_prompt=negative, cfg_scale=scale
        )


class EditRequest(ImageRequest):
    model_config = ConfigDict(strict=False)  # A form has only text.

    image: bytes
    mask: bytes | None = None
    strength: float | None = Field(None, gt=0, le=1)


def _fit(diffusion_info: DiffusionInfo, width: int, height: int) -> Size:
    """The nearest size below, with about the same shape, that can be drawn."""
    scale = min(
        1, math.sqrt(diffusion_info.max_area / (width * height)), MAX_SIDE / max(width, height)
    )
    unit = diffusion_info.size_multiple
    return max(int(width * scale) // unit, 1) * unit, max(int(height * scale) // unit, 1) * unit
