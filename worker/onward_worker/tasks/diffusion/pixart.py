"""PixArt, as diffusers' PixArtAlphaPipeline and PixArtSigmaPipeline run it."""

import torch
from diffusers.image_processor import PixArtImageProcessor
from diffusers.pipelines.pixart_alpha import pipeline_pixart_alpha as alpha
from diffusers.pipelines.pixart_alpha import pipeline_pixart_sigma as sigma
from torch import Tensor
from torch.nn import functional

from onward_protocol.limits import MAX_DENOISING_STEPS, DiffusionInfo
from onward_worker.tasks.diffusion.components import Components
from onward_worker.tasks.diffusion.family import (
    BatchEntry,
    EncodedPrompt,
    ImageState,
    PipelineFamily,
)

_SCHEDULERS = (
    *("DPMSolverMultistepScheduler", "DDIMScheduler", "DDPMScheduler", "LCMScheduler"),
    *("EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler"),
)
_TRAINED_SIZES = {
    256: alpha.ASPECT_RATIO_256_BIN,
    512: alpha.ASPECT_RATIO_512_BIN,
    1024: alpha.ASPECT_RATIO_1024_BIN,
    2048: sigma.ASPECT_RATIO_2048_BIN,
}
"""By the side of the square one."""


class PixArt(PipelineFamily):
    PIPELINES = ("PixArtAlphaPipeline", "PixArtSigmaPipeline")

    def __init__(self, components: Components) -> None:
        self._is_alpha = components.pipeline == "PixArtAlphaPipeline"
        prompt_tokens = components.prompt_tokens(120 if self._is_alpha else 300)
        self._scheduler = components.scheduler(*_SCHEDULERS)
        self._tokenizer = components.tokenizer("tokenizer", "T5Tokenizer")
        vae, self._t5, self._transformer = components.networks(
            vae="AutoencoderKL",
            text_encoder="T5EncoderModel",
            transformer="PixArtTransformer2DModel",
        )
        super().__init__(components, vae)
        # With a step for every timestep one comes twice, and DPM-Solver divides by zero.
        max_steps = self._scheduler.config.num_train_timesteps - 1
        if type(self._scheduler).__name__ == "LCMScheduler":
            max_steps = self._scheduler.config.original_inference_steps
        side = self._transformer.config.sample_size * self._scale
        self.info = DiffusionInfo(
            components.pipeline,
            prompt_tokens,
            size_multiple=self._transformer.config.patch_size * self._scale,
            default_side=side,
            default_steps=20,
            default_guidance=4.5,
            guidance_is_cfg=True,
            resizes=side in _TRAINED_SIZES,
            max_steps=min(max_steps, MAX_DENOISING_STEPS),
            tokenizer=self._tokenizer.backend_tokenizer.to_str().encode(),
            lowercases=True,
        )

    def encode(self, prompt: str) -> EncodedPrompt:
        """Nothing attends to the padding, so T5 is spared it."""
        embeds, most = self._t5(self._tokenize(prompt))[0], self.info.prompt_tokens
        mask = torch.arange(most, device=self._device)[None] < embeds.shape[1]
        return EncodedPrompt(functional.pad(embeds, (0, 0, 0, most - embeds.shape[1])), mask)

    def predict(self, entries: list[BatchEntry]) -> Tensor:
        states, prompts = zip(*entries, strict=True)
        x = torch.cat([s.scheduler.scale_model_input(s.latents, s.timestep) for s in states])
        height, width = (side * self._scale for side in x.shape[2:])
        sizes = {"resolution": [height, width], "aspect_ratio": [height / width]}
        output: Tensor = self._transformer(
            x,
            encoder_hidden_states=torch.cat([prompt.embeds for prompt in prompts]),
            encoder_attention_mask=torch.cat([prompt.extra for prompt in prompts]),
            timestep=torch.stack([state.timestep for state in states]),
            added_cond_kwargs={name: x.new_tensor([row] * len(x)) for name, row in sizes.items()},
        ).sample
        return output[:, : x.shape[1]]  # The rest is a learned variance.

    def advance(self, state: ImageState, prediction: Tensor) -> Tensor:
        results: tuple[Tensor, ...] = state.scheduler.step(
            prediction,
            state.timestep,
            state.latents,
            generator=state.generator,
            return_dict=False,
        )
        # In a single step, Alpha takes the scheduler's estimate of the clean image.
        return results[-1 if self._is_alpha and state.params.steps == 1 else 0]

    def _prepare(self, state: ImageState) -> None:
        scheduler, height, width = state.scheduler, state.params.height, state.params.width
        scheduler.set_timesteps(state.params.steps, device=self._device)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
        if sizes := _TRAINED_SIZES.get(self.info.default_side):
            height, width = PixArtImageProcessor.classify_height_width_bin(height, width, sizes)
        state.latents = self._noise(state, width, height) * scheduler.init_noise_sigma

    def _decode(self, state: ImageState) -> Tensor:
        image: Tensor = self._vae.decode(state.latents / self._vae.config.scaling_factor).sample
        height, width = state.params.height, state.params.width
        ratio = max(height / image.shape[2], width / image.shape[3])
        # Diffusers' own rounding can leave this a pixel short, and then crops away everything.
        cover = max(int(image.shape[2] * ratio), height), max(int(image.shape[3] * ratio), width)
        top, left = (cover[0] - height) // 2, (cover[1] - width) // 2
        resized: Tensor = functional.interpolate(image, cover, mode="bilinear")
        return resized[..., top : top + height, left : left + width]
