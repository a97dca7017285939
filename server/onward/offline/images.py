"""From Python's values to requests for images, and back."""

import os
from contextlib import aclosing
from io import BytesIO
from pathlib import Path

from PIL import Image

from onward.endpoints.images import EDITS, IMAGES, ImagesReply
from onward.errors import RequestError
from onward.offline.methods import Method

ImageFile = Image.Image | bytes | str | os.PathLike[str]


def drawing_with(**given: ImageFile | None) -> Method[ImagesReply]:
    files = {name: None if file is None else _content(name, file) for name, file in given.items()}
    edits = any(content is not None for content in files.values())
    return Method(EDITS if edits else IMAGES, lambda prompt: files | {"prompt": prompt})


async def whole_images(reply: ImagesReply) -> list[Image.Image]:
    images = {}
    async with aclosing(reply.steps()) as steps:
        async for step in steps:
            if step.pixels is not None:
                image = images[step.image] = Image.fromarray(step.pixels)
                image.info["seed"] = reply.seed(step.image)
    return [images[index] for index in sorted(images)]


def _content(name: str, file: ImageFile) -> bytes:
    try:
        if isinstance(file, Image.Image):
            file = file.convert("RGB") if file.mode in ("CMYK", "YCbCr") else file  # Not in PNG.
            file.save(content := BytesIO(), "png", compress_level=0)
            return content.getvalue()
        return file if isinstance(file, bytes) else Path(file).read_bytes()
    except (OSError, TypeError) as error:
        raise RequestError(f"cannot read the {name}: {error}", name) from error
