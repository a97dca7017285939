"""Flux, as diffusers' FluxPipeline and FluxInpaintPipeline run it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.arrays import U8Image
from onward_protocol.diffusion import MASK_THRESHOLD
from onward_protocol.errors import OnwardError
from onward_protocol.limits import DiffusionInfo
from onward_worker.tasks.diffusion.components import Components
from onward_worker.tasks.diffusion.family import (
    BatchEntry,
    EncodedPrompt,
    ImageState,
    InpaintLatents,
    PipelineFamily,
)

_PATCH = 2


class Flux(PipelineFamily):
    PIPELINES = ("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline")

    def __init__(self, components: Components) -> None:
        prompt_tokens = components.prompt_tokens(512)
        self._scheduler = components.scheduler("FlowMatchEulerDiscreteScheduler")
        self._clip_tokenizer = components.tokenizer("tokenizer", "CLIPTokenizer")
        self._tokenizer = components.tokenizer("tokenizer_2", "T5Tokenizer")
        vae, self._clip, self._t5, self._transformer = components.networks(
            vae="AutoencoderKL",
            text_encoder="CLIPTextModel",
            text_encoder_2="T5EncoderModel",
            transformer="FluxTransformer2DModel",
        )
        super().__init__(components, vae)
        if self._transformer.config.in_channels != self._vae.config.latent_channels * _PATCH**2:
            raise OnwardError("this Flux transformer takes a control image, which is not supported")
        is_dev = self._transformer.config.guidance_embeds
        self.info = DiffusionInfo(
            components.pipeline,
            prompt_tokens,
            size_multiple=_PATCH * self._scale,
            default_side=128 * self._scale,
            default_steps=28 if is_dev else 4,
            default_guidance=3.5 if is_dev else 0.0,
            mask_stride=self._scale,
            tokenizer=self._tokenizer.backend_tokenizer.to_str().encode(),
        )

    def encode(self, prompt: str) -> EncodedPrompt:
        """Flux was trained to attend to the padding, and with CLIP summing up a prompt's start."""
        most = self._clip.config.max_position_embeddings
        start = self._clip_tokenizer(prompt, max_length=most, padding="max_length", truncation=True)
        pooled = self._clip(self._tensor([start.input_ids])).pooler_output
        return EncodedPrompt(self._t5(self._tokenize(prompt, padding="max_length"))[0], pooled)

    def predict(self, entries: list[BatchEntry]) -> Tensor:
        states, prompts = zip(*entries, strict=True)
        patches = functional.pixel_unshuffle(torch.cat([s.latents for s in states]), _PATCH)
        image_ids = torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[2:])))
        guidance = self._tensor([state.params.guidance for state in states])
        velocity: Tensor = self._transformer(
            patches.flatten(2).mT.contiguous(),
            encoder_hidden_states=torch.cat([prompt.embeds for prompt in prompts]),
            pooled_projections=torch.cat([prompt.extra for prompt in prompts]),
            timestep=torch.stack([state.timestep for state in states]).to(patches) / 1000,
            guidance=guidance if self.info.default_guidance else None,
            img_ids=image_ids.to(patches),
            txt_ids=patches.new_zeros(self.info.prompt_tokens, 3),
        ).sample
        return functional.pixel_shuffle(velocity.mT.reshape(patches.shape), _PATCH)

    def advance(self, state: ImageState, prediction: Tensor) -> Tensor:
        latents: Tensor = state.scheduler.step(
            prediction, state.timestep, state.latents, generator=state.generator
        ).prev_sample
        if state.original is None:
            return latents
        return latents.where(state.original.mask, _noised(state, state.step + 1))

    def _prepare(self, state: ImageState) -> None:
        params, settings = state.params, state.scheduler.config
        tokens = params.width * params.height // self.info.size_multiple**2
        least, most = settings.base_image_seq_len, settings.max_image_seq_len
        slope = (settings.max_shift - settings.base_shift) / (most - least)
        state.scheduler.set_timesteps(
            sigmas=np.linspace(1, 1 / params.steps, params.steps),
            mu=settings.base_shift + slope * (tokens - least),
            device=self._device,
        )
        state.scheduler.set_begin_index(state.step)
        if params.original is None:
            state.latents = self._noise(state, params.width, params.height)
        else:
            state.original = self._encode_image(state, params.original)
            state.latents = _noised(state, state.step)

    def _encode_image(self, state: ImageState, original: U8Image) -> InpaintLatents:
        colours, alpha = self._tensor(original).permute(2, 0, 1)[None].tensor_split([3], dim=1)
        posterior = self._vae.encode((colours / 255 * 2 - 1).to(self._dtype)).latent_dist
        sample, vae = posterior.sample(state.generator), self._vae.config
        noise = self._noise(state, state.params.width, state.params.height)
        mask = alpha[..., :: self._scale, :: self._scale] >= MASK_THRESHOLD
        return InpaintLatents((sample - vae.shift_factor) * vae.scaling_factor, noise, mask)

    def _decode(self, state: ImageState) -> Tensor:
        latents = state.latents / self._vae.config.scaling_factor + self._vae.config.shift_factor
        image: Tensor = self._vae.decode(latents).sample
        return image


def _noised(state: ImageState, step: int) -> Tensor:
    """The original, with as much noise as this step begins with."""
    assert state.original is not None
    clean, noise, _ = state.original
    sigma: Tensor = state.scheduler.sigmas[step].to(noise)
    return sigma * noise + (1 - sigma) * clean
