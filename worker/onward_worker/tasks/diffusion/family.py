"""An image's state between denoising steps, and what each family of pipelines must implement."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward_protocol.arrays import U8Image
from onward_protocol.diffusion import DiffusionParams
from onward_protocol.errors import WorkerError
from onward_protocol.limits import DiffusionInfo
from onward_worker.tasks.diffusion.components import Components

_LIVE_DECODER_TENSORS = 6


class EncodedPrompt(NamedTuple):
    embeds: Tensor
    extra: Tensor
    """Flux's pooled vector, or PixArt's mask."""


class InpaintLatents(NamedTuple):
    """The image that an edit starts from. Outside the mask, the edit keeps it."""

    clean: Tensor
    noise: Tensor
    mask: Tensor


@dataclass(eq=False)
class ImageState:
    params: DiffusionParams
    prompts: list[EncodedPrompt]
    """The positive one, and then any negative one."""
    scheduler: Any
    generator: torch.Generator
    step: int
    latents: Tensor = field(init=False)
    original: InpaintLatents | None = None

    @property
    def timestep(self) -> Tensor:
        timestep: Tensor = self.scheduler.timesteps[self.step]
        return timestep


BatchEntry = tuple[ImageState, EncodedPrompt]
"""One entry of the transformer's batch."""


class PipelineFamily:
    info: DiffusionInfo
    _scheduler: Any
    _tokenizer: Any
    """T5's."""

    def __init__(self, components: Components, vae: Any) -> None:
        self._device, self._dtype, self._vae = components.device, components.dtype, vae
        widths = self._vae.config.block_out_channels
        self._scale = 2 ** (len(widths) - 1)
        """Pixels along the side of one latent."""
        self.bytes_per_pixel = _LIVE_DECODER_TENSORS * max(widths[:2]) * self._dtype.itemsize
        """At the peak, which comes in the decoder."""

    def encode(self, prompt: str) -> EncodedPrompt:
        raise NotImplementedError

    def begin(self, params: DiffusionParams, prompts: list[EncodedPrompt]) -> ImageState:
        scheduler = type(self._scheduler).from_config(self._scheduler.config)
        generator = torch.Generator().manual_seed(params.seed)  # The same noise on any device.
        state = ImageState(params, prompts, scheduler, generator, params.skipped_steps)
        self._prepare(state)
        return state

    def predict(self, entries: list[BatchEntry]) -> Tensor:
        """Their latents have one shape."""
        raise NotImplementedError

    def advance(self, state: ImageState, prediction: Tensor) -> Tensor:
        """The latents after this step."""
        raise NotImplementedError

    def finish(self, state: ImageState) -> U8Image:
        image = check_finite(self._decode(state))[0]
        levels = (image * 0.5 + 0.5).clamp(0, 1).float() * 255
        return levels.round().byte().permute(1, 2, 0).contiguous().cpu().numpy()

    def _prepare(self, state: ImageState) -> None:
        """Sets its schedule and its first latents."""
        raise NotImplementedError

    def _decode(self, state: ImageState) -> Tensor:
        raise NotImplementedError

    def _tokenize(self, prompt: str, padding: str = "do_not_pad") -> Tensor:
        most = self.info.prompt_tokens
        encoded = self._tokenizer(prompt, max_length=most, padding=padding, truncation=True)
        return self._tensor([encoded.input_ids])

    def _noise(self, state: ImageState, width: int, height: int) -> Tensor:
        shape = (1, self._vae.config.latent_channels, height // self._scale, width // self._scale)
        return torch.randn(shape, generator=state.generator, dtype=self._dtype).to(self._device)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._device)


def check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise WorkerError("the model produced an image that is NaN or infinite")
    return values
