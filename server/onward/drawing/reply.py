"""A request's images as files, in one JSON reply or in a stream of events."""

import base64
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from io import BytesIO

from PIL import Image
from pydantic_core import to_json

from onward.bodies.reply import EVENTS, Stream
from onward.bodies.schema import Json
from onward.drawing.painting import Painting, Stage
from onward.offload import offload


async def write_images(painting: Painting) -> bytes | Stream:
    return Stream(_events(painting), EVENTS) if painting.body.stream else await _whole(painting)


async def _whole(painting: Painting) -> bytes:
    async with aclosing(painting.stages()) as stages:
        files = {s.image: await _file(painting, s) async for s in stages if s.pixels is not None}
    data = b",".join(files[image] for image in sorted(files))
    fields = {"created": int(time.time())} | _describe(painting)
    return b'%b,"data":[%b]}' % (to_json(fields)[:-1], data)


async def _events(painting: Painting) -> AsyncGenerator[bytes]:
    """One for each step of each image. The last holds its file."""
    subject = "image_edit" if painting.edit else "image_generation"
    async with aclosing(painting.stages()) as stages:
        async for stage in stages:
            kind = f"{subject}.{'progress' if stage.pixels is None else 'completed'}"
            fields = {"type": kind, "index": stage.image, "step": stage.step, "steps": stage.steps}
            if stage.pixels is None:
                data = to_json(fields)
            else:
                fields |= {"created_at": int(time.time()), "quality": "auto"} | _describe(painting)
                data = await _file(painting, stage, **fields)
            yield b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


async def _file(painting: Painting, stage: Stage, **fields: object) -> bytes:
    body, pixels = painting.body, stage.pixels
    assert pixels is not None

    def write() -> bytes:
        # A higher level of PNG compression takes several times as long, for a tenth fewer bytes.
        settings = {"quality": body.output_compression, "compress_level": 1}
        Image.fromarray(pixels).save(file := BytesIO(), body.output_format, **settings)
        encoded = base64.b64encode(file.getbuffer())
        return to_json(fields | {"seed": painting.seed(stage.image), "b64_json": encoded})

    return await offload(pixels.size, write, inline=False)


def _describe(painting: Painting) -> Json:
    drawing, usage = painting.drawing, painting.usage
    images = drawing.tokens if painting.edit else 0
    return {
        "model": painting.model.name,
        "size": f"{drawing.width}x{drawing.height}",
        "output_format": painting.body.output_format,
        "background": "opaque",
        "usage": {
            "input_tokens": usage.prompt_tokens + images,
            "input_tokens_details": {"text_tokens": usage.prompt_tokens, "image_tokens": images},
            "output_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + images + usage.completion_tokens,
        },
    }
