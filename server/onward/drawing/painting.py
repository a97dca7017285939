"""Runs the images of one request, and counts what they use."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onward.answers.generation import Usage
from onward.drawing.edits import Edit
from onward.drawing.prompts import count_tokens
from onward.drawing.requests import SEEDS, EditRequest, ImageRequest
from onward.engine.ticket import Rows, Ticket
from onward.errors import RequestError
from onward.metrics import Tally
from onward.offload import offload
from onward.served_model import ServedModel
from onward_protocol.arrays import U8Image
from onward_protocol.control import Task
from onward_protocol.diffusion import Drawing
from onward_protocol.errors import WorkerError
from onward_protocol.requests import Submit


class Stage(NamedTuple):
    """How far one of the request's images has come."""

    image: int
    step: int
    steps: int
    pixels: U8Image | None
    """After the last step."""


@dataclass(frozen=True)
class Painting:
    model: ServedModel
    body: ImageRequest
    tenant: str
    drawing: Drawing
    edit: Edit | None
    usage: Usage

    def seed(self, image: int) -> int:
        return (self.drawing.seed + image) % SEEDS

    async def stages(self) -> AsyncGenerator[Stage]:
        """Closing the generator cancels the rest."""
        tally = Tally(self.model.metrics, self.body.n, self.usage.prompt_tokens)
        running: dict[Ticket, int] = {}
        async with AsyncExitStack() as stack:
            drawing = await self._admit(self.edit, stack) if self.edit else self.drawing
            steps, done = drawing.steps - drawing.skipped_steps, [0] * self.body.n
            session = self.model.engine.session(self.body.caller(self.tenant), Task.DRAW)
            stack.enter_context(session)
            stack.enter_context(tally)
            for image in range(self.body.n):
                own = replace(drawing, seed=self.seed(image))
                running[session.submit(Submit(np.zeros(steps, np.int32), 0, drawing=own))] = image
                if self.edit:
                    await asyncio.sleep(0)  # Copying the original held the event loop.
            while running:
                for rows in await session.receive():
                    image, pixels = running[rows.ticket], _pixels(rows)
                    done[image] += 1
                    if pixels is not None:
                        del running[rows.ticket]
                        tally.finish()
                        self.model.metrics.generated_tokens.inc(drawing.tokens)
                        self.usage.completion_tokens += drawing.tokens
                    yield Stage(image, done[image], steps, pixels)

    async def _admit(self, edit: Edit, stack: AsyncExitStack) -> Drawing:
        """Its pixels count against the budget until the stack closes."""
        drawing, caller = self.drawing, self.body.caller(self.tenant)
        size = edit.nbytes + 4 * drawing.width * drawing.height * (self.body.n + 1)
        async with caller.in_time():
            room = self.model.pixels.room(self.tenant, size, edit.nbytes)
            account = await stack.enter_async_context(room)
            return await account.decode(lambda: edit.apply(drawing))


async def plan_painting(model: ServedModel, body: ImageRequest, tenant: str = "") -> Painting:
    model.engine.check_room(tenant, Task.DRAW)
    painter, edit = model.engine.limits().painter, None
    assert painter is not None
    if isinstance(body, EditRequest):
        if not painter.mask_stride:
            raise RequestError(f"{painter.pipeline} cannot edit an image", "image")
        edit = await offload(len(body.image), lambda: Edit(body, painter), inline=False)
    drawing = body.drawing(painter, edit.size if edit else None)
    tokens = await offload(drawing.nbytes, lambda: count_tokens(painter, drawing), inline=False)
    return Painting(model, body, tenant, drawing, edit, Usage(prompt_tokens=tokens))


def _pixels(rows: Rows) -> U8Image | None:
    drawn = next((drawn for drawn in rows.output.drawn if drawn.row in rows.span), None)
    if drawn and drawn.fault:
        raise WorkerError(drawn.fault)
    return drawn.pixels if drawn else None
