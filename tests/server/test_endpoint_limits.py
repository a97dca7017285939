"""Every endpoint gets its memory budget, its window and its metrics from the request stream."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from io import BytesIO

import pytest
from PIL import Image

from onward.endpoints.registry import ENDPOINTS
from onward.engine.budget import ReplyBudget, Reservation
from onward.generation.served_model import ServedModel
from onward.inputs.tokenizer import Tokenizer
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import BatchingLimits, DiffusionInfo, Pooling, Recommender
from onward_protocol.requests import Submit
from tests.checkpoints import SMOL_135M
from tests.scheduler.fake_worker import limits
from tests.server.world import World, engine_with

BY_PATH = {endpoint.path: endpoint for endpoint in ENDPOINTS}
TEXT = limits(vocab_size=49152)
POOLS = replace(TEXT, pooling=Pooling(8), batching=BatchingLimits(False, whole_prompts_up_to=64))
Image.new("RGB", (32, 32)).save(PNG := BytesIO(), "png")
RERANK = {"query": "A", "documents": ["B", "C"]}
CASES = {
    "/v1/chat/completions": ({"messages": [{"role": "user", "content": "Hi"}], "n": 2}, 2),
    "/v1/completions": ({"prompt": "Hi", "use_beam_search": True, "n": 3}, 3),
    "/v1/logits": ({"prompt": "Hi"}, 1),
    "/v1/embeddings": ({"input": ["A", "B"]}, 2),
    "/v1/rerank": (RERANK, 3),
    "/v2/rerank": (RERANK, 3),
    "/v1/recommendations": ({"prompt": "Hi"}, 1),
    "/v1/images/generations": ({"prompt": "Hi", "n": 2}, 2),
    "/v1/images/edits": ({"prompt": "Hi", "image": PNG.getvalue()}, 1),
}
"""A body, and the number of its outputs."""


class SilentReplica:
    """It never answers, so whatever is submitted stays open."""

    def __init__(self):
        self.open, self.has_work = set(), asyncio.Event()

    def send(self, message):
        self.has_work.set()
        if isinstance(message, Submit):
            self.open.add(message.request_id)
        else:
            self.open.remove(message.request_id)


@pytest.fixture(scope="module")
def files():
    return ModelFiles(SMOL_135M)


@pytest.fixture(scope="module")
def tokenizer(files):
    return Tokenizer(files)


def worker_for(path, files):
    if "images" in path:
        definition = files.require("tokenizer.json").read_bytes()
        pipeline = DiffusionInfo("Pipeline", 9, 16, 32, 4, 0, mask_stride=8, tokenizer=definition)
        return replace(TEXT, diffusion=pipeline)
    if "recommendations" in path:
        return replace(TEXT, recommender=Recommender(100))
    return POOLS if "embeddings" in path or "rerank" in path else TEXT


async def start(engine, tokenizer, path, fields, reservation):
    """The request's usage, and the task that reads its reply."""
    endpoint, model = BY_PATH[path], ServedModel("fake", engine, tokenizer)
    work = await endpoint.prepare(model, endpoint.body(**fields), "")

    async def read():
        return [chunk async for chunk in work.chunks(reservation)]

    return work.usage, asyncio.create_task(read())


async def leave(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def metric(engine, name, **labels):
    return engine.metrics.registry.get_sample_value(name, {"model_name": "fake"} | labels)


@pytest.mark.parametrize("path", BY_PATH)
def test_work_waits_for_its_memory_and_is_counted_and_cancelled(path, files, tokenizer):
    async def main():
        engine, replica, budget = engine_with(), SilentReplica(), ReplyBudget()
        engine.on_ready(0, replica, worker_for(path, files))
        fields, outputs = CASES[path]
        with Reservation(budget) as reservation:
            with Reservation(budget, "other") as other:
                other.charge(2 * budget.limit)
                usage, task = await start(engine, tokenizer, path, fields, reservation)
                while not (budget.accounts[""].waiting or replica.open or task.done()):
                    await asyncio.sleep(0)
                assert not replica.open
                assert metric(engine, "vllm:prompt_tokens_total") == 0
            await replica.has_work.wait()
            assert metric(engine, "vllm:prompt_tokens_total") == usage.prompt_tokens > 0
            # What is generated is counted as it comes.
            assert budget.held > 0 or path.endswith("completions")
            await leave(task)
        assert (replica.open, budget.held) == (set(), 0)
        assert metric(engine, "vllm:request_success_total", finished_reason="abort") == outputs

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize(("tokens", "window"), [(1, 32), (16, 16), (200, 4)])
def test_only_four_steps_of_embeddings_are_open_at_once(tokenizer, tokens, window):
    async def main():
        engine, replica = engine_with(), SilentReplica()
        engine.on_ready(0, replica, POOLS)
        fields = {"input": [[5] * tokens] * 100, "add_special_tokens": False}
        _, task = await start(engine, tokenizer, "/v1/embeddings", fields, Reservation())
        await replica.has_work.wait()
        assert len(replica.open) == window
        await leave(task)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_logits_in_several_windows_count_as_one_finished_request(tokenizer, monkeypatch):
    monkeypatch.setattr("onward.generation.logits._WINDOW_VALUES", 1)

    async def main():
        world, fields = World(), {"prompt": [0, 1, 3] * 5, "all_positions": True}
        _, task = await start(world.engine, tokenizer, "/v1/logits", fields, Reservation())
        while not task.done():
            world.step()
            await asyncio.sleep(0)
        assert task.result()
        return world.engine

    engine = asyncio.run(asyncio.wait_for(main(), 60))
    assert metric(engine, "vllm:request_queue_time_seconds_count") == 4
    assert metric(engine, "vllm:e2e_request_latency_seconds_count") == 1
    for reason, count in (("stop", 1), ("abort", 0)):
        assert metric(engine, "vllm:request_success_total", finished_reason=reason) == count
