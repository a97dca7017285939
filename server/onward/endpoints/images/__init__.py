"""Images from a diffusion pipeline."""
