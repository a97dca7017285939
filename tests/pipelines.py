"""Random diffusion pipelines, saved by diffusers in its real format, and their own images."""

import string
from functools import cache

import diffusers
import numpy as np
import torch
import transformers

_CHARACTERS = string.ascii_letters + string.digits + ".,"
_SHIFTS = {"dev": {"shift": 3.0, "use_dynamic_shifting": True}, "schnell": {}}


def save_flux(folder, variant="dev", *, heads=2, head_size=16, layers=1, vae_width=8):
    """Its transformer has `layers` double blocks, and twice as many single ones."""
    torch.manual_seed(0)
    pieces = [*_CHARACTERS, *(f"{character}</w>" for character in _CHARACTERS)]
    vocab = {piece: i for i, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    clip = transformers.CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=1,
        bos_token_id=len(vocab) - 2,
        eos_token_id=2,  # As in Flux's own.
    )
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=layers,
        num_single_layers=2 * layers,
        attention_head_dim=head_size,
        num_attention_heads=heads,
        joint_attention_dim=heads * head_size,
        pooled_projection_dim=32,
        guidance_embeds=variant == "dev",
        axes_dims_rope=(head_size // 4, 3 * head_size // 8, 3 * head_size // 8),
    )
    diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(**_SHIFTS[variant]),
        _vae(vae_width, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159),
        transformers.CLIPTextModel(clip),
        transformers.CLIPTokenizer(vocab, [], model_max_length=77),
        *_t5(heads, head_size, layers),
        transformer,
    ).save_pretrained(folder)
    return folder


def save_pixart(
    folder, variant="Sigma", *, heads=3, head_size=16, layers=2, vae_width=8, **settings
):
    torch.manual_seed(0)
    width = heads * head_size
    transformer = diffusers.PixArtTransformer2DModel(
        num_attention_heads=heads,
        attention_head_dim=head_size,
        num_layers=layers,
        cross_attention_dim=width,
        caption_channels=width,
        **{"sample_size": 8} | settings,
    )
    encoder, tokenizer = _t5(heads, head_size, layers // 2)
    scheduler = diffusers.DPMSolverMultistepScheduler()
    vae = _vae(vae_width, scaling_factor=100.0)  # Random weights remove little of the noise.
    pipeline = getattr(diffusers, f"PixArt{variant}Pipeline")
    pipeline(tokenizer, encoder, vae, transformer, scheduler).save_pretrained(folder)
    return folder


def _vae(width, **settings):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[width, 2 * width, 4 * width, 4 * width],
        norm_num_groups=min(width // 2, 32),
        **settings,
    )


def _t5(heads, head_size, layers):
    vocab = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *_CHARACTERS)]
    config = transformers.T5Config(
        vocab_size=len(vocab),
        d_model=heads * head_size,
        d_kv=head_size,
        d_ff=5 * heads * head_size // 2,
        num_layers=layers,
        num_heads=heads,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config), transformers.T5Tokenizer(vocab, extra_ids=0)


@cache
def load_reference(folder, kind=diffusers.DiffusionPipeline, **options):
    """Returns a function of a request's fields, which gives the pipeline's pixels."""
    pipeline = kind.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)

    def draw(prompt, *, size, seed, steps, guidance=None, **more):
        width, height = map(int, size.split("x"))
        if guidance is not None:
            more["guidance_scale"] = guidance
        if "PixArt" in type(pipeline).__name__:
            is_binned = pipeline.transformer.config.sample_size >= 32
            more |= {"clean_caption": False, "use_resolution_binning": is_binned}
        generator = torch.Generator().manual_seed(seed)
        more |= {"width": width, "height": height, "num_inference_steps": steps}
        return np.asarray(pipeline(prompt, generator=generator, **more).images[0])

    return draw


def difference(image, expected):
    """The largest, in levels of 255."""
    assert np.shape(image) == expected.shape
    assert expected.std() > 10, "an image this flat would match anything"
    return np.abs(np.asarray(image).astype(int) - expected).max()
