"""One image file: its size, from the header alone, and later its pixels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO

import numpy as np
from PIL import Image, ImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from onward.inputs.images.containers import (
    Bare,
    UnreadableError,
    bare_gif,
    bare_jpeg,
    bare_png,
    bare_webp,
)
from onward.inputs.images.sources import refusal

MAX_PIXELS = 64 << 20
MAX_ASPECT_RATIO = 200

_Format = type[PngImageFile | JpegImageFile | WebPImageFile | GifImageFile]
_FORMATS: dict[bytes, tuple[_Format, Callable[[bytes], Bare]]] = {
    b"\x89PNG": (PngImageFile, bare_png),
    b"\xff\xd8\xff": (JpegImageFile, bare_jpeg),
    b"RIFF": (WebPImageFile, bare_webp),
    b"GIF8": (GifImageFile, bare_gif),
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
    def __init__(self, place: int | str, content: bytes) -> None:
        """`place` is where the request has it, for errors."""
        magic = next(filter(content.startswith, _FORMATS), None)
        if magic is None:
            raise refusal(place, "is not a PNG, JPEG, WebP or GIF file")
        self._place, (self._kind, strip) = place, _FORMATS[magic]
        try:
            bare = strip(content)
        except UnreadableError as error:
            raise refusal(place, str(error)) from None
        self._content, self._orientation = bare.content, bare.orientation
        self.nbytes = len(bare.content) + len(content) * 4 // 3
        """With the data URL that its request may still hold."""
        with self._open() as image:
            width, height = image.size
        if width * height > MAX_PIXELS:
            raise refusal(place, f"has {width} by {height} pixels; the limit is {MAX_PIXELS:,}")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            limit = f"the limit of its aspect ratio is {MAX_ASPECT_RATIO}"
            raise refusal(place, f"has {width} by {height} pixels; {limit}")
        self.size = (height, width) if self._orientation >= 5 else (width, height)
        """Width and height, when it is upright."""

    def decode(self) -> Image.Image:
        """Upright, in RGB, on white. Of an animation, the first frame."""
        return self._load(_to_rgb)

    def holes(self) -> Image.Image:
        """Upright: white where it is fully transparent, and elsewhere black."""
        return self._load(lambda i: i.convert("RGBA").getchannel("A").point([255] + [0] * 255))

    def _load(self, flatten: Callable[[Image.Image], Image.Image]) -> Image.Image:
        with self._open() as image:
            # In pieces, libjpeg would read a run of padding again for each piece.
            image.decodermaxblock = len(self._content)
            image.load()
            flat = flatten(_on_clear_canvas(image) if isinstance(image, GifImageFile) else image)
        return flat.transpose(_TURNS[self._orientation]) if self._orientation in _TURNS else flat

    @contextmanager
    def _open(self) -> Iterator[ImageFile.ImageFile]:
        try:
            yield self._kind(BytesIO(self._content))
        except Exception as error:  # Pillow's parsers fail in many ways.
            cause = f"is a corrupt {self._kind.format} file: {error!s:.100}"
            raise refusal(self._place, cause) from error


def _on_clear_canvas(gif: GifImageFile) -> Image.Image:
    """A frame may be smaller than its file. Pillow would fill the rest with some colour."""
    canvas, box = Image.new("RGBA", gif.size), gif.dispose_extent
    canvas.paste(gif.crop(box).convert("RGBA"), box)
    return canvas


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
