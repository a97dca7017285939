"""The image and the mask of an edit, as the worker takes them."""

from dataclasses import replace

import numpy as np
from PIL import Image

from onward.endpoints.images.requests import EditRequest
from onward.errors import RequestError
from onward.inputs.images.picture import Picture
from onward_protocol.diffusion import MASK_THRESHOLD, DiffusionParams
from onward_protocol.limits import DiffusionInfo

_WHOLE_IMAGE_STRENGTH = 0.6
"""At 1, nothing of it would be left."""


class Edit:
    """Reads only the headers, until `apply`."""

    def __init__(self, body: EditRequest, diffusion_info: DiffusionInfo) -> None:
        self._image = self._mask = Picture("image", body.image)
        self.size, self._strength = self._image.size, body.strength
        self._stride = diffusion_info.mask_stride
        self.nbytes = self._image.nbytes
        if body.mask is not None:
            self._mask = Picture("mask", body.mask)
            self.nbytes += self._mask.nbytes
        if self._mask.size != self.size:
            sizes = "the mask is {}x{}, and the image {}x{}".format(*self._mask.size, *self.size)
            raise RequestError(f"{sizes}: they must be the same", "mask")

    def apply(self, diffusion_params: DiffusionParams) -> DiffusionParams:
        holes, strength = self._mask.holes(), self._strength or 1
        if not holes.getbbox():
            if self._mask is not self._image:
                raise RequestError("the mask has no fully transparent area to repaint", "mask")
            holes, strength = Image.new("L", (1, 1), 255), self._strength or _WHOLE_IMAGE_STRENGTH
        size, steps = (diffusion_params.width, diffusion_params.height), diffusion_params.steps
        layers = [i.resize(size, Image.Resampling.LANCZOS) for i in (self._image.decode(), holes)]
        original = np.dstack([np.asarray(layer) for layer in layers])
        if original[:: self._stride, :: self._stride, 3].max() < MASK_THRESHOLD:
            least = f"{self._stride} pixels across"
            raise RequestError(f"the transparent areas are too thin: make one {least}", "mask")
        skipped = min(int(steps - steps * strength), steps - 1)
        return replace(diffusion_params, original=original, skipped_steps=skipped)
