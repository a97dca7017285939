"""Runs the images of one request, and counts what they use."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onward.endpoints.images.edits import Edit
from onward.endpoints.images.prompts import count_tokens
from onward.endpoints.images.requests import SEEDS, EditRequest, ImageRequest
from onward.engine.metrics import RequestMetrics
from onward.engine.ticket import Rows, SequenceState
from onward.errors import RequestError
from onward.generation.generation import Usage
from onward.generation.served_model import ServedModel
from onward.offload import offload
from onward_protocol.arrays import U8Image
from onward_protocol.diffusion import DiffusionParams
from onward_protocol.errors import WorkerError
from onward_protocol.limits import Task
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
    diffusion_params: DiffusionParams
    edit: Edit | None
    usage: Usage

    def seed(self, image: int) -> int:
        return (self.diffusion_params.seed + image) % SEEDS

    async def stages(self) -> AsyncGenerator[Stage]:
        """Closing the generator cancels the rest."""
        tally = RequestMetrics(self.model.metrics, self.body.n, self.usage.prompt_tokens)
        running: dict[SequenceState, int] = {}
        async with AsyncExitStack() as stack:
            diffusion_params = (
                await self._admit(self.edit, stack) if self.edit else self.diffusion_params
            )
            steps, done = diffusion_params.steps - diffusion_params.skipped_steps, [0] * self.body.n
            session = self.model.engine.session(self.body.caller(self.tenant), Task.DIFFUSION)
            stack.enter_context(session)
            stack.enter_context(tally)
            for image in range(self.body.n):
                own = replace(diffusion_params, seed=self.seed(image))
                running[session.submit(Submit(np.zeros(steps, np.int32), 0, diffusion=own))] = image
                if self.edit:
                    await asyncio.sleep(0)  # Copying the original held the event loop.
            while running:
                for rows in await session.receive():
                    image, pixels = running[rows.ticket], _pixels(rows)
                    done[image] += 1
                    if pixels is not None:
                        del running[rows.ticket]
                        tally.finish()
                        self.model.metrics.generated_tokens.inc(diffusion_params.tokens)
                        self.usage.completion_tokens += diffusion_params.tokens
                    yield Stage(image, done[image], steps, pixels)

    async def _admit(self, edit: Edit, stack: AsyncExitStack) -> DiffusionParams:
        """Its pixels count against the budget until the stack closes."""
        diffusion_params, caller = self.diffusion_params, self.body.caller(self.tenant)
        size = edit.nbytes + 4 * diffusion_params.width * diffusion_params.height * (
            self.body.n + 1
        )
        async with caller.in_time():
            room = self.model.pixels.room(self.tenant, size, edit.nbytes)
            account = await stack.enter_async_context(room)
            return await account.decode(lambda: edit.apply(diffusion_params))


async def plan_painting(model: ServedModel, body: ImageRequest, tenant: str = "") -> Painting:
    model.engine.check_room(tenant, Task.DIFFUSION)
    diffusion_info, edit = model.engine.limits().diffusion, None
    assert diffusion_info is not None
    if isinstance(body, EditRequest):
        if not diffusion_info.mask_stride:
            raise RequestError(f"{diffusion_info.pipeline} cannot edit an image", "image")
        edit = await offload(len(body.image), lambda: Edit(body, diffusion_info), inline=False)
    diffusion_params = body.diffusion_params(diffusion_info, edit.size if edit else None)
    tokens = await offload(
        diffusion_params.nbytes,
        lambda: count_tokens(diffusion_info, diffusion_params),
        inline=False,
    )
    return Painting(model, body, tenant, diffusion_params, edit, Usage(prompt_tokens=tokens))


def _pixels(rows: Rows) -> U8Image | None:
    drawn = next((drawn for drawn in rows.output.images if drawn.row in rows.span), None)
    if drawn and drawn.fault:
        raise WorkerError(drawn.fault)
    return drawn.pixels if drawn else None
