"""A request's images as files, in one JSON reply or in a stream of events."""

import base64
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from io import BytesIO

from PIL import Image
from pydantic_core import to_json

from onward.endpoints.base import EVENTS, Stream, json_stream
from onward.endpoints.images.painting import Painting, Stage
from onward.endpoints.schema import Json
from onward.engine.budget import Reservation
from onward.offload import offload

_PIXEL_BYTES = 4
"""As the base64 of a file that does not compress."""


def stream_images(painting: Painting, reservation: Reservation) -> Stream:
    diffusion_params, body = painting.diffusion_params, painting.body
    size = _PIXEL_BYTES * diffusion_params.width * diffusion_params.height * body.n
    if body.stream:
        return Stream(_events(painting, size, reservation), EVENTS)
    return json_stream(size, partial(_whole, painting), reservation)


async def _whole(painting: Painting) -> Json:
    async with aclosing(painting.stages()) as stages:
        files = {s.image: await _file(painting, s) async for s in stages if s.pixels is not None}
    data = map(files.pop, sorted(files))
    return {"created": int(time.time())} | _describe(painting) | {"data": data}


async def _events(painting: Painting, size: int, reservation: Reservation) -> AsyncGenerator[bytes]:
    """One for each step of each image. The last holds its file."""
    await reservation.reserve(size)
    subject = "image_edit" if painting.edit else "image_generation"
    async with aclosing(painting.stages()) as stages:
        async for stage in stages:
            kind = f"{subject}.{'progress' if stage.pixels is None else 'completed'}"
            fields = {"type": kind, "index": stage.image, "step": stage.step, "steps": stage.steps}
            if stage.pixels is not None:
                fields |= {"created_at": int(time.time()), "quality": "auto"} | _describe(painting)
                fields |= await _file(painting, stage)
            yield b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json(fields))


async def _file(painting: Painting, stage: Stage) -> Json:
    body, pixels = painting.body, stage.pixels
    assert pixels is not None

    def write() -> Json:
        # A higher level of PNG compression takes several times as long, for a tenth fewer bytes.
        settings = {"quality": body.output_compression, "compress_level": 1}
        Image.fromarray(pixels).save(file := BytesIO(), body.output_format, **settings)
        encoded = base64.b64encode(file.getbuffer()).decode()
        return {"seed": painting.seed(stage.image), "b64_json": encoded}

    return await offload(pixels.size, write, inline=False)


def _describe(painting: Painting) -> Json:
    diffusion_params, usage = painting.diffusion_params, painting.usage
    images = diffusion_params.tokens if painting.edit else 0
    return {
        "model": painting.model.name,
        "size": f"{diffusion_params.width}x{diffusion_params.height}",
        "output_format": painting.body.output_format,
        "background": "opaque",
        "usage": {
            "input_tokens": usage.prompt_tokens + images,
            "input_tokens_details": {"text_tokens": usage.prompt_tokens, "image_tokens": images},
            "output_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + images + usage.completion_tokens,
        },
    }
