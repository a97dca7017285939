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
from onward_worker.tasks.diffusion.family import Canvas, Family, Original, Pass, Text

_PATCH = 2


class Flux(Family):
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
        self.diffusion_info = DiffusionInfo(
            components.pipeline,
            prompt_tokens,
            size_multiple=_PATCH * self._scale,
            default_side=128 * self._scale,
            default_steps=28 if is_dev else 4,
            default_guidance=3.5 if is_dev else 0.0,
            mask_stride=self._scale,
            tokenizer=self._tokenizer.backend_tokenizer.to_str().encode(),
        )

    def encode(self, prompt: str) -> Text:
        """Flux was trained to attend to the padding, and with CLIP summing up a prompt's start."""
        most = self._clip.config.max_position_embeddings
        start = self._clip_tokenizer(prompt, max_length=most, padding="max_length", truncation=True)
        pooled = self._clip(self._tensor([start.input_ids])).pooler_output
        return Text(self._t5(self._tokenize(prompt, padding="max_length"))[0], pooled)

    def predict(self, passes: list[Pass]) -> Tensor:
        canvases, texts = zip(*passes, strict=True)
        patches = functional.pixel_unshuffle(torch.cat([c.latents for c in canvases]), _PATCH)
        places = torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[2:])))
        guidance = self._tensor([canvas.diffusion_params.guidance for canvas in canvases])
        velocity: Tensor = self._transformer(
            patches.flatten(2).mT.contiguous(),
            encoder_hidden_states=torch.cat([text.states for text in texts]),
            pooled_projections=torch.cat([text.extra for text in texts]),
            timestep=torch.stack([canvas.timestep for canvas in canvases]).to(patches) / 1000,
            guidance=guidance if self.diffusion_info.default_guidance else None,
            img_ids=places.to(patches),
            txt_ids=patches.new_zeros(self.diffusion_info.prompt_tokens, 3),
        ).sample
        return functional.pixel_shuffle(velocity.mT.reshape(patches.shape), _PATCH)

    def advance(self, canvas: Canvas, prediction: Tensor) -> Tensor:
        latents: Tensor = canvas.scheduler.step(
            prediction, canvas.timestep, canvas.latents, generator=canvas.generator
        ).prev_sample
        if canvas.original is None:
            return latents
        return latents.where(canvas.original.repainted, _noised(canvas, canvas.step + 1))

    def _prepare(self, canvas: Canvas) -> None:
        diffusion_params, settings = canvas.diffusion_params, canvas.scheduler.config
        tokens = (
            diffusion_params.width * diffusion_params.height // self.diffusion_info.size_multiple**2
        )
        least, most = settings.base_image_seq_len, settings.max_image_seq_len
        slope = (settings.max_shift - settings.base_shift) / (most - least)
        canvas.scheduler.set_timesteps(
            sigmas=np.linspace(1, 1 / diffusion_params.steps, diffusion_params.steps),
            mu=settings.base_shift + slope * (tokens - least),
            device=self._device,
        )
        canvas.scheduler.set_begin_index(canvas.step)
        if diffusion_params.original is None:
            canvas.latents = self._noise(canvas, diffusion_params.width, diffusion_params.height)
        else:
            canvas.original = self._read(canvas, diffusion_params.original)
            canvas.latents = _noised(canvas, canvas.step)

    def _read(self, canvas: Canvas, original: U8Image) -> Original:
        colours, mask = self._tensor(original).permute(2, 0, 1)[None].tensor_split([3], dim=1)
        spread = self._vae.encode((colours / 255 * 2 - 1).to(self._dtype)).latent_dist
        sample, vae = spread.sample(canvas.generator), self._vae.config
        noise = self._noise(canvas, canvas.diffusion_params.width, canvas.diffusion_params.height)
        repainted = mask[..., :: self._scale, :: self._scale] >= MASK_THRESHOLD
        return Original((sample - vae.shift_factor) * vae.scaling_factor, noise, repainted)

    def _decode(self, canvas: Canvas) -> Tensor:
        latents = canvas.latents / self._vae.config.scaling_factor + self._vae.config.shift_factor
        image: Tensor = self._vae.decode(latents).sample
        return image


def _noised(canvas: Canvas, step: int) -> Tensor:
    """The original, with as much noise as this step begins with."""
    assert canvas.original is not None
    clean, noise, _ = canvas.original
    sigma: Tensor = canvas.scheduler.sigmas[step].to(noise)
    return sigma * noise + (1 - sigma) * clean
