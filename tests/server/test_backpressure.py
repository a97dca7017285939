"""Requests over the real scheduler and a fake worker, where how much is open can be seen."""

import asyncio

from onward.endpoints.completions import CompletionRequest, completion_reply
from onward.endpoints.logits import LogitsRequest, logits_reply
from onward.engine.budget import Reservation
from onward.generation import logits
from onward.generation.served_model import ServedModel
from onward.inputs.tokenizer import Tokenizer
from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import SMOL_135M
from tests.server.world import LIMITS, World


def run(work):
    """The result of `work(model, world)`, and the most sequences that were open at once."""

    async def main():
        world, most = World(), 0
        model = ServedModel("fake", world.engine, Tokenizer(ModelFiles(SMOL_135M)))
        task = asyncio.create_task(work(model, world))
        while not task.done():
            most = max(most, len(world.replicas[0].scheduler.sequences))
            world.step()
            await asyncio.sleep(0)
        return task.result(), most

    return asyncio.run(main())


def test_choices_wait_in_the_server_when_their_prompts_add_up(monkeypatch):
    async def work(model, _):
        body = CompletionRequest(prompt=[[0, 1, 3], [3, 1, 0]], n=5, seed=1, max_tokens=1)
        reply = await completion_reply(model, body)
        return list(await reply.generation.whole(Reservation()))

    expected, most = run(work)
    assert (len(expected), most) == (10, 10)
    monkeypatch.setattr("onward.engine.stream._MAX_OPEN_BYTES", 24)
    assert run(work) == (expected, 2)


def test_logits_are_not_computed_far_ahead_of_their_reader(monkeypatch):
    monkeypatch.setattr(logits, "_WINDOW_VALUES", 2 * LIMITS.vocab_size)

    async def work(model, world):
        reply = await logits_reply(model, LogitsRequest(prompt=[0, 1, 3] * 5, all_positions=True))
        blocks = reply.rows.blocks()
        counts = [len((await anext(blocks))["logits"])]
        for _ in range(50):
            await asyncio.sleep(0)
        steps = world.replicas[0].scheduler.stats().steps
        return steps, sum(counts + [len(block["logits"]) async for block in blocks])

    assert run(work) == ((2, 15), 1)
