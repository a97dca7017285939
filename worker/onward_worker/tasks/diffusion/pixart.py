"""PixArt, as diffusers' PixArtAlphaPipeline and PixArtSigmaPipeline run it."""

import torch
from diffusers.image_processor import PixArtImageProcessor
from diffusers.pipelines.pixart_alpha import pipeline_pixart_alpha as alpha
from diffusers.pipelines.pixart_alpha import pipeline_pixart_sigma as sigma
from torch import Tensor
from torch.nn import functional

from onward_protocol.limits import MAX_DENOISING_STEPS, DiffusionInfo
from onward_worker.tasks.diffusion.components import Components
from onward_worker.tasks.diffusion.family import Canvas, Family, Pass, Text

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


class PixArt(Family):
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
        self.diffusion_info = DiffusionInfo(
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

    def encode(self, prompt: str) -> Text:
        """Nothing attends to the padding, so T5 is spared it."""
        states, most = self._t5(self._tokenize(prompt))[0], self.diffusion_info.prompt_tokens
        mask = torch.arange(most, device=self._device)[None] < states.shape[1]
        return Text(functional.pad(states, (0, 0, 0, most - states.shape[1])), mask)

    def predict(self, passes: list[Pass]) -> Tensor:
        canvases, texts = zip(*passes, strict=True)
        x = torch.cat([c.scheduler.scale_model_input(c.latents, c.timestep) for c in canvases])
        height, width = (side * self._scale for side in x.shape[2:])
        sizes = {"resolution": [height, width], "aspect_ratio": [height / width]}
        output: Tensor = self._transformer(
            x,
            encoder_hidden_states=torch.cat([text.states for text in texts]),
            encoder_attention_mask=torch.cat([text.extra for text in texts]),
            timestep=torch.stack([canvas.timestep for canvas in canvases]),
            added_cond_kwargs={name: x.new_tensor([row] * len(x)) for name, row in sizes.items()},
        ).sample
        return output[:, : x.shape[1]]  # The rest is a learned variance.

    def advance(self, canvas: Canvas, prediction: Tensor) -> Tensor:
        results: tuple[Tensor, ...] = canvas.scheduler.step(
            prediction,
            canvas.timestep,
            canvas.latents,
            generator=canvas.generator,
            return_dict=False,
        )
        # In a single step, Alpha takes the scheduler's estimate of the clean image.
        return results[-1 if self._is_alpha and canvas.diffusion_params.steps == 1 else 0]

    def _prepare(self, canvas: Canvas) -> None:
        scheduler, height, width = (
            canvas.scheduler,
            canvas.diffusion_params.height,
            canvas.diffusion_params.width,
        )
        scheduler.set_timesteps(canvas.diffusion_params.steps, device=self._device)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
        if sizes := _TRAINED_SIZES.get(self.diffusion_info.default_side):
            height, width = PixArtImageProcessor.classify_height_width_bin(height, width, sizes)
        canvas.latents = self._noise(canvas, width, height) * scheduler.init_noise_sigma

    def _decode(self, canvas: Canvas) -> Tensor:
        image: Tensor = self._vae.decode(canvas.latents / self._vae.config.scaling_factor).sample
        height, width = canvas.diffusion_params.height, canvas.diffusion_params.width
        ratio = max(height / image.shape[2], width / image.shape[3])
        # Diffusers' own rounding can leave this a pixel short, and then crops away everything.
        cover = max(int(image.shape[2] * ratio), height), max(int(image.shape[3] * ratio), width)
        top, left = (cover[0] - height) // 2, (cover[1] - width) // 2
        resized: Tensor = functional.interpolate(image, cover, mode="bilinear")
        return resized[..., top : top + height, left : left + width]
