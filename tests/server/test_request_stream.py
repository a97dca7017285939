"""Request streams over the real scheduler and a fake worker, through crashes and pauses."""

import asyncio
import random
from contextlib import AsyncExitStack
from unittest.mock import AsyncMock, Mock

import pytest

from onward.engine.engine import Engine
from onward.engine.request import Caller
from onward.errors import DeadlineError, OverloadedError
from onward.options import ModelOptions
from onward.replicas import supervisor
from onward.replicas.replica import ReplicaLost
from onward_protocol.errors import OnwardError, WorkerError
from tests.scheduler.fake_worker import generate, logits, undisturbed
from tests.server.world import LETHAL, World, read, stream_of


@pytest.mark.parametrize("seed", range(48))
def test_no_row_is_lost_or_repeated_and_only_a_poison_request_fails(seed, monkeypatch):
    monkeypatch.setattr("onward.engine.request._MAX_UNREAD_STEPS", 3)
    rng = random.Random(seed)
    prompts = [rng.choices([0, 1, 2], k=rng.randint(2, 20)) for _ in range(9)]
    requests = [logits(0, prompts[0], 1), generate(0, prompts[1], 9, first_row=0)]
    requests += [generate(0, p, 30, stop_token_ids=rng.choice([(), (2,)])) for p in prompts[2:]]
    poison = [generate(0, [*prompts[n], LETHAL], 5) for n in range(seed % 3)]

    async def main():
        world, everyone = World(replicas=1 + seed % 4), requests + poison
        rng.shuffle(everyone)
        tasks = {id(r): asyncio.create_task(read(world, r, rng)) for r in everyone}
        calm = 0
        while not all(task.done() for task in tasks.values()):
            await asyncio.sleep(0)
            world.step()
            # Crashes so frequent that a lone request gets nowhere would rightly make it poison.
            if (calm := calm + 1) > 12 and rng.random() < 0.2:
                world.crash(rng.randrange(len(world.replicas)), crashed=rng.random() < 0.5)
                calm = 0
        assert [tasks[id(r)].result() for r in requests] == list(map(undisturbed, requests))
        assert all(isinstance(tasks[id(r)].exception(), WorkerError) for r in poison)
        assert world.is_idle()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_reader_that_stops_gives_up_its_slot_and_holds_a_bounded_backlog(monkeypatch):
    monkeypatch.setattr("onward.engine.request._MAX_UNREAD_STEPS", 10)

    async def main():
        world = World()
        async with stream_of(world.engine) as stream:
            await stream.submit([(0, generate(0, [1], 200))])
            for _ in range(100):
                world.step()
            assert world.is_idle()
            assert len(list(await anext(stream))) == 11

    asyncio.run(main())


def test_crashes_at_different_chunks_of_a_prompt_are_not_its_fault():
    async def main():
        world, request = World(), generate(0, [1] * 200, 3)
        reader = asyncio.create_task(read(world, request, random.Random(0)))
        for steps in (2, 18, 11, 7):
            await asyncio.sleep(0)
            for _ in range(steps):
                world.step()
            world.crash()
        while not reader.done():
            world.step()
            await asyncio.sleep(0)
        assert reader.result() == undisturbed(request)

    asyncio.run(main())


def test_a_replica_that_cannot_even_be_spawned_is_tried_again(monkeypatch):
    async def lost_at_once(*_):
        return ReplicaLost("lost")

    first = Mock(processes={}, follow=lost_at_once, wait_closed=AsyncMock())
    spawn = Mock(side_effect=[first, *[OSError("no memory")] * 4])
    monkeypatch.setattr(supervisor, "start_replica", spawn)
    monkeypatch.setattr(supervisor, "_BACKOFF_SECONDS", [0] * 6)
    config = ModelOptions("fake").replica_config()
    with pytest.raises(OnwardError, match=r"5 times: .* no memory"):
        asyncio.run(Engine(supervisor.Supervisor(config), "fake", True, 0).run())


def test_a_deadline_cancels_the_work():
    async def main():
        world = World()
        async with stream_of(world.engine, Caller(timeout=0.001)) as stream:
            await stream.submit([(0, generate(0, [1], 200))])
            with pytest.raises(DeadlineError):
                await anext(stream)
            assert world.is_idle()

    asyncio.run(main())


def test_unread_sequences_leave_the_queue_up_to_a_limit(monkeypatch):
    monkeypatch.setattr("onward.engine.engine._ROOM_FOR_PAUSED", 10)
    monkeypatch.setattr("onward.engine.request._MAX_UNREAD_STEPS", 1)

    async def main():
        world = World(max_queued=6)
        async with AsyncExitStack() as stack:
            for _ in range(2):
                stream = await stack.enter_async_context(stream_of(world.engine))
                await stream.submit(enumerate([generate(0, [1], 9)] * 10))
                while not world.is_idle():
                    world.step()
            with pytest.raises(OverloadedError):
                world.engine.check_room("")

    asyncio.run(main())


def test_a_full_queue_refuses_the_flood_but_not_a_light_tenant(monkeypatch):
    monkeypatch.setattr("onward.engine.engine._ROOM_FOR_LIGHT_TENANTS", 10)

    async def main():
        world = World(max_queued=6)
        async with AsyncExitStack() as stack:

            async def fill(tenant, most):
                for count in range(most):
                    stream = stream_of(world.engine, Caller(tenant))
                    await stack.enter_async_context(stream)
                    try:
                        await stream.submit([(0, generate(0, [1], 9))])
                    except OverloadedError:
                        return count
                return most

            assert await fill("flood", 99) == 10
            assert await fill("light", 99) == 5
            assert sum([await fill(f"one of many {n}", 1) for n in range(99)]) == 5
        world.engine.check_room("flood")

    asyncio.run(main())


def test_sequences_are_built_only_as_the_window_has_room(monkeypatch):
    monkeypatch.setattr("onward.engine.stream._MAX_OPEN_BYTES", 2 * generate(0, [1], 1).nbytes)
    built, read_order = [], []

    def sequences(indices):
        for index in indices:
            built.append(index)
            yield index, generate(0, [1], 1)

    async def main():
        world = World()
        async with stream_of(world.engine) as stream:
            await stream.submit(sequences(range(4)))
            await stream.submit(sequences([9]))
            assert built == [0, 1]
            stepping = asyncio.create_task(step_for_ever(world))
            async for batch in stream:
                assert len(built) - len(read_order) <= 2
                read_order.extend(rows.sequence.index for rows in batch)
            stepping.cancel()

    asyncio.run(asyncio.wait_for(main(), 60))
    assert built == read_order == [0, 1, 9, 2, 3]


async def step_for_ever(world):
    while True:
        world.step()
        await asyncio.sleep(0)


def test_a_cancelled_sequence_gives_no_more_rows_even_of_the_batch_at_hand():
    async def main():
        world, indices = World(), []
        async with stream_of(world.engine) as stream:
            await stream.submit(enumerate([generate(0, [1], 3)] * 2))
            while not world.is_idle():
                world.step()
            async for batch in stream:
                for rows in batch:
                    indices.append(rows.sequence.index)
                    if rows.sequence.index == 0:
                        stream.cancel(rows.sequence)
        assert indices == [0, 1, 1, 1]

    asyncio.run(asyncio.wait_for(main(), 60))
