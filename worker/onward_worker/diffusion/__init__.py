"""Images from diffusion transformers."""
