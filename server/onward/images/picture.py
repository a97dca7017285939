"""One image file: its size, from the header alone, and later its pixels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from onward.images.sources import refusal

MAX_PIXELS = 64 << 20
MAX_ASPECT_RATIO = 200
MAX_JPEG_SCANS = 1000
"""Each is a pass over the whole image, however few bytes it takes."""

_FORMATS: dict[bytes, type[PngImageFile | JpegImageFile | WebPImageFile]] = {
    b"\x89PNG": PngImageFile,
    b"\xff\xd8\xff": JpegImageFile,
    b"RIFF": WebPImageFile,
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. From 5 on, width and height change places."""


class Picture:
    def __init__(self, index: int, content: bytes) -> None:
        """`index` is its place among the request's images, for errors."""
        self._index, self.content = index, content
        with self._open() as image:
            (width, height), self._orientation = image.size, _orientation(image)
            scans = content.count(b"\xff\xda") if image.format == "JPEG" else 0
        if width * height > MAX_PIXELS:
            raise refusal(index, f"has {width} by {height} pixels; the limit is {MAX_PIXELS:,}")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            limit = f"the limit of its aspect ratio is {MAX_ASPECT_RATIO}"
            raise refusal(index, f"has {width} by {height} pixels; {limit}")
        if scans > MAX_JPEG_SCANS:
            raise refusal(index, f"has {scans} JPEG scans; the limit is {MAX_JPEG_SCANS}")
        self.size = (height, width) if self._orientation >= 5 else (width, height)
        """Width and height, when it is upright."""

    def decode(self) -> Image.Image:
        """Upright, in RGB, on white. Of an animation, the first frame."""
        with self._open() as image:
            image.load()
            flat = _to_rgb(image)
        return flat.transpose(_TURNS[self._orientation]) if self._orientation in _TURNS else flat

    @contextmanager
    def _open(self) -> Iterator[ImageFile.ImageFile]:
        kind = next((k for magic, k in _FORMATS.items() if self.content.startswith(magic)), None)
        if kind is None:
            raise refusal(self._index, "is not a PNG, JPEG or WebP file")
        try:
            yield kind(BytesIO(self.content))
        except Exception as error:  # Pillow's parsers fail in many ways.
            cause = f"is a corrupt {kind.format} file: {error!s:.100}"
            raise refusal(self._index, cause) from error


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # As in a browser, broken metadata does not spoil the picture.
        # The base class's method, since that of a PNG would decode every pixel first.
        if (value := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _TURNS:
            return int(value)
    return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys, and not scale them.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
