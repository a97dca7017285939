"""Requests for images and edits, in OpenAI's shape, and their replies as JSON or events."""

import base64
import math
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from io import BytesIO
from typing import Annotated, Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import ConfigDict, Field, WithJsonSchema
from pydantic_core import to_json
from tokenizers import Tokenizer

from onward.endpoints import reply_schemas, unsupported_fields
from onward.endpoints.base import EVENTS, Endpoint, json_chunks
from onward.endpoints.multipart import FORM
from onward.endpoints.schema import JSON, Json, QueuedRequest
from onward.engine.budget import Reservation
from onward.engine.request import Caller, Rows, Usage
from onward.engine.stream import RequestStream
from onward.errors import RequestError
from onward.generation.served_model import ServedModel
from onward.inputs.images.picture import Picture
from onward.inputs.images.processors import Size
from onward.offload import offload
from onward_protocol.arrays import U8Image
from onward_protocol.diffusion import MASK_THRESHOLD, DiffusionParams
from onward_protocol.errors import ProtocolError, WorkerError
from onward_protocol.limits import MAX_DENOISING_STEPS, MAX_SIDE, DiffusionInfo, Task
from onward_protocol.requests import Submit

MAX_IMAGES = 10
MAX_PROMPT_CHARACTERS = 32_000
SEEDS = 2**63
_TRUE_CFG_SCALE = 4.0
_WHOLE_IMAGE_STRENGTH = 0.6
"""At 1, nothing of the original would be left."""
_PIXEL_BYTES = 4
"""As the base64 of a file that does not compress."""

Upload = Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
"""Generators of clients know a file by this format, which FastAPI leaves out."""


class ImageRequest(QueuedRequest):
    """A field that is None takes the pipeline's default."""

    unsupported = unsupported_fields.IMAGES

    prompt: str = Field(min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    negative_prompt: str = Field("", max_length=MAX_PROMPT_CHARACTERS)
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    size: str = Field("auto", pattern="^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    steps: int | None = Field(None, ge=1, le=MAX_DENOISING_STEPS)
    guidance: float | None = Field(None, ge=0, le=100)
    true_cfg_scale: float | None = Field(None, ge=0, le=100)
    seed: int = Field(-1, ge=-1, lt=SEEDS)
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False

    def diffusion_params(
        self, info: DiffusionInfo, original: Size | None = None
    ) -> DiffusionParams:
        """Of the first image. Raises RequestError for whatever the pipeline cannot do."""
        if self.output_format == "png" and self.output_compression < 100:
            raise RequestError("output_compression is for jpeg and webp", "output_compression")
        width, height = self._size(info, original)
        seed = self.seed if self.seed >= 0 else secrets.randbits(32)  # Torch reads no more bits.
        tokens, steps = info.tokens(width, height), self.steps or info.default_steps
        if steps > info.max_steps:
            raise RequestError(f"this model takes up to {info.max_steps} steps", "steps")
        params = DiffusionParams(self.prompt.encode(), width, height, tokens, seed, steps)
        return self._guide(info, params)

    def _size(self, info: DiffusionInfo, original: Size | None) -> Size:
        if self.size == "auto":
            return _fit(info, *(original or (info.default_side, info.default_side)))
        width, height = map(int, self.size.split("x"))
        try:
            info.check_size(width, height)
        except ProtocolError as error:
            raise RequestError(str(error), "size") from None
        return width, height

    def _guide(self, info: DiffusionInfo, params: DiffusionParams) -> DiffusionParams:
        guidance = info.default_guidance if self.guidance is None else self.guidance
        scale, source = self.true_cfg_scale, "true_cfg_scale"
        if info.guidance_is_cfg:
            if scale is not None:
                raise RequestError(f"{info.pipeline} has no {source}: use guidance", source)
            scale, source = guidance, "guidance"
        elif guidance > 1 and not info.default_guidance:
            message = "this model takes no guidance: use true_cfg_scale, or a negative_prompt"
            raise RequestError(message, "guidance")
        elif scale is None:
            scale = _TRUE_CFG_SCALE if self.negative_prompt else 1
        if self.negative_prompt and scale <= 1:
            raise RequestError(f"negative_prompt needs a {source} above 1", "negative_prompt")
        negative = self.negative_prompt.encode() if scale > 1 else None
        return replace(params, guidance=guidance, negative_prompt=negative, cfg_scale=scale)


class EditRequest(ImageRequest):
    model_config = ConfigDict(strict=False)  # A form has only text.

    image: Upload
    mask: Upload | None = None
    strength: float | None = Field(None, gt=0, le=1)


class EditSource:
    """The image and the mask of an edit. Only their headers are read, until `apply`."""

    def __init__(self, body: EditRequest, info: DiffusionInfo) -> None:
        self._image = self._mask = Picture("image", body.image)
        self.size, self._strength = self._image.size, body.strength
        self._stride = info.mask_stride
        self.nbytes = self._image.nbytes
        if body.mask is not None:
            self._mask = Picture("mask", body.mask)
            self.nbytes += self._mask.nbytes
        if self._mask.size != self.size:
            sizes = "the mask is {}x{}, and the image {}x{}".format(*self._mask.size, *self.size)
            raise RequestError(f"{sizes}: they must be the same", "mask")

    def apply(self, params: DiffusionParams) -> DiffusionParams:
        holes, strength = self._mask.holes(), self._strength or 1
        if not holes.getbbox():
            if self._mask is not self._image:
                raise RequestError("the mask has no fully transparent area to repaint", "mask")
            holes, strength = Image.new("L", (1, 1), 255), self._strength or _WHOLE_IMAGE_STRENGTH
        size, steps = (params.width, params.height), params.steps
        layers = [i.resize(size, Image.Resampling.LANCZOS) for i in (self._image.decode(), holes)]
        original = np.dstack([np.asarray(layer) for layer in layers])
        if original[:: self._stride, :: self._stride, 3].max() < MASK_THRESHOLD:
            least = f"{self._stride} pixels across"
            raise RequestError(f"the transparent areas are too thin: make one {least}", "mask")
        skipped = min(int(steps - steps * strength), steps - 1)
        return replace(params, original=original, skipped_steps=skipped)


class DenoisingStep(NamedTuple):
    """How far one of the request's images has come."""

    image: int
    step: int
    steps: int
    pixels: U8Image | None
    """After the last step."""


@dataclass(frozen=True)
class ImagesReply:
    model: ServedModel
    body: ImageRequest
    caller: Caller
    params: DiffusionParams
    edit: EditSource | None
    usage: Usage

    @property
    def media_type(self) -> str:
        return EVENTS if self.body.stream else JSON

    def seed(self, image: int) -> int:
        return (self.params.seed + image) % SEEDS

    async def steps(self, reservation: Reservation | None = None) -> AsyncGenerator[DenoisingStep]:
        """Closing the generator cancels the rest."""
        params, count = self.params, self.body.n
        stream = RequestStream(
            self.model.engine,
            self.caller,
            Task.DIFFUSION,
            self.usage,
            outputs=count,
            reservation=reservation,
            nbytes=_PIXEL_BYTES * params.width * params.height * count,
        )
        async with stream, AsyncExitStack() as stack:
            if self.edit:
                params = await self._decode(self.edit, stack)
            steps, done = params.steps - params.skipped_steps, [0] * count
            prompt = np.zeros(steps, np.int32)
            await stream.submit(
                (image, Submit(prompt, 0, diffusion=replace(params, seed=self.seed(image))))
                for image in range(count)
            )
            async for batch in stream:
                for rows in batch:
                    image, pixels = rows.sequence.index, _pixels(rows)
                    done[image] += 1
                    if pixels is not None:
                        stream.metrics.add_tokens(image, params.tokens, timed=False)
                        stream.metrics.finish()
                    yield DenoisingStep(image, done[image], steps, pixels)

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        if self.body.stream:
            return self._events(reservation)
        return json_chunks(partial(self._fields, reservation))

    async def _decode(self, edit: EditSource, stack: AsyncExitStack) -> DiffusionParams:
        """Its pixels count against the media budget until the stack closes."""
        params = self.params
        size = edit.nbytes + 4 * params.width * params.height * (self.body.n + 1)
        async with self.caller.in_time():
            room = self.model.pixels.room(self.caller.tenant, size, edit.nbytes)
            account = await stack.enter_async_context(room)
            return await account.decode(lambda: edit.apply(params))

    async def _fields(self, reservation: Reservation) -> Json:
        async with aclosing(self.steps(reservation)) as steps:
            files = {s.image: await self._file(s) async for s in steps if s.pixels is not None}
        data = map(files.pop, sorted(files))
        return {"created": int(time.time())} | self._describe() | {"data": data}

    async def _events(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        """One for each step of each image. The last holds its file."""
        subject = "image_edit" if self.edit else "image_generation"
        async with aclosing(self.steps(reservation)) as steps:
            async for step in steps:
                kind = f"{subject}.{'progress' if step.pixels is None else 'completed'}"
                fields = {"type": kind, "index": step.image, "step": step.step, "steps": step.steps}
                if step.pixels is not None:
                    fields |= {"created_at": int(time.time()), "quality": "auto"} | self._describe()
                    fields |= await self._file(step)
                yield b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json(fields))

    async def _file(self, step: DenoisingStep) -> Json:
        body, pixels = self.body, step.pixels
        assert pixels is not None

        def write() -> Json:
            # More PNG compression takes several times as long, for a tenth fewer bytes.
            settings = {"quality": body.output_compression, "compress_level": 1}
            Image.fromarray(pixels).save(file := BytesIO(), body.output_format, **settings)
            encoded = base64.b64encode(file.getbuffer()).decode()
            return {"seed": self.seed(step.image), "b64_json": encoded}

        return await offload(pixels.size, write, inline=False)

    def _describe(self) -> Json:
        text, images = self.usage.prompt_tokens, self.params.tokens if self.edit else 0
        return {
            "model": self.model.name,
            "size": f"{self.params.width}x{self.params.height}",
            "output_format": self.body.output_format,
            "background": "opaque",
            "usage": {
                "input_tokens": text + images,
                "input_tokens_details": {"text_tokens": text, "image_tokens": images},
                "output_tokens": self.usage.completion_tokens,
                "total_tokens": text + images + self.usage.completion_tokens,
            },
        }


async def images_reply(model: ServedModel, body: ImageRequest, tenant: str = "") -> ImagesReply:
    model.engine.check_room(tenant, Task.DIFFUSION)
    info, edit = model.engine.limits().diffusion, None
    assert info is not None
    if isinstance(body, EditRequest):
        if not info.mask_stride:
            raise RequestError(f"{info.pipeline} cannot edit an image", "image")
        edit = await offload(len(body.image), lambda: EditSource(body, info), inline=False)
    params = body.diffusion_params(info, edit.size if edit else None)
    tokens = await offload(params.nbytes, lambda: count_tokens(info, params), inline=False)
    return ImagesReply(model, body, body.caller(tenant), params, edit, Usage(tokens))


def count_tokens(info: DiffusionInfo, params: DiffusionParams) -> int:
    """With the worker's own tokenizer. Raises RequestError if a prompt is too long for it."""
    texts, limit = list(map(info.clean, params.prompts)), info.prompt_tokens
    counts = list(map(len, _load_tokenizer(info.tokenizer).encode_batch_fast(texts)))
    for count, param in zip(counts, ("prompt", "negative_prompt"), strict=False):
        if count > limit:
            raise RequestError(f"{param} has {count} tokens; the limit is {limit}", param)
    return sum(counts)


@lru_cache(1)
def _load_tokenizer(definition: bytes) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_buffer(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _fit(info: DiffusionInfo, width: int, height: int) -> Size:
    """The nearest size below, with about the same shape, that the pipeline can make."""
    scale = min(1, math.sqrt(info.max_area / (width * height)), MAX_SIDE / max(width, height))
    unit = info.size_multiple
    return max(int(width * scale) // unit, 1) * unit, max(int(height * scale) // unit, 1) * unit


def _pixels(rows: Rows) -> U8Image | None:
    image = next((image for image in rows.output.images if image.row in rows.span), None)
    if image and image.fault:
        raise WorkerError(image.fault)
    return image.pixels if image else None


IMAGES = Endpoint(
    "/v1/images/generations",
    ImageRequest,
    images_reply,
    "Images of a prompt",
    reply_schemas.ImageResponse,
    EVENTS,
)
EDITS = replace(
    IMAGES,
    path="/v1/images/edits",
    body=EditRequest,
    summary="An image, inpainted where a mask is transparent",
    body_type=FORM,
)
