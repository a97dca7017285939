"""From Python's values to requests for images, and back."""

import os
from contextlib import aclosing
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from onward.bodies.schema import Json, validate
from onward.drawing.painting import Painting, plan_painting
from onward.drawing.requests import EditRequest, ImageRequest
from onward.errors import RequestError
from onward.served_model import ServedModel

ImageFile = Image.Image | bytes | str | os.PathLike[str]

_NOT_FIELDS = {"prompt", "image", "mask", "output_format", "output_compression", "stream"}
"""They shape a reply over HTTP, or are arguments of their own."""


def read_files(**files: ImageFile | None) -> dict[str, bytes]:
    return {name: _content(name, file) for name, file in files.items() if file is not None}


async def prepare_painting(files: Json, model: ServedModel, prompt: Any, fields: Json) -> Painting:
    if refused := fields.keys() & _NOT_FIELDS:
        raise RequestError(f"{min(refused)} is a field only over HTTP", min(refused))
    body = validate(EditRequest if files else ImageRequest, fields | files | {"prompt": prompt})
    model.check_name(body.model)
    return await plan_painting(model, body)


async def whole_images(painting: Painting) -> list[Image.Image]:
    images = {}
    async with aclosing(painting.stages()) as stages:
        async for stage in stages:
            if stage.pixels is not None:
                image = images[stage.image] = Image.fromarray(stage.pixels)
                image.info["seed"] = painting.seed(stage.image)
    return [images[index] for index in sorted(images)]


def _content(name: str, file: ImageFile) -> bytes:
    try:
        if isinstance(file, Image.Image):
            file.save(content := BytesIO(), "png", compress_level=0)
            return content.getvalue()
        return file if isinstance(file, bytes) else Path(file).read_bytes()
    except (OSError, TypeError) as error:
        raise RequestError(f"cannot read the {name}: {error}", name) from error
