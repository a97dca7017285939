"""Where sequences go: the router alone, and under an engine whose replicas crash."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward.engine.engine import Engine
from onward.engine.routing import ReplicaRouter, SeenPrefixes, Target, prefixes_of
from onward.errors import UnavailableError
from onward.options import ModelOptions
from onward.replicas import supervisor
from onward.replicas.replica import ProcessStatus, ReplicaLost
from onward_protocol.errors import WorkerError
from onward_protocol.limits import BatchingLimits
from onward_protocol.multimodal import Media
from onward_protocol.requests import SchedulerStats
from tests.scheduler.fake_worker import generate, limits, undisturbed
from tests.server.world import LETHAL, World, engine_with, read, stream_of

ROOMY = limits(max_num_seqs=64, num_blocks=10_000)


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def request(prompt, **fields):
    return replace(generate(0, prompt, 1), **fields)


def targets_of(count, info=ROOMY):
    return [Target(index, 0, info) for index in range(count)]


@given(st.integers(0, 5000), st.integers(0, 300))
def test_a_shared_prefix_is_known_to_within_a_sixteenth(shared, more):
    seen = SeenPrefixes(10_000)
    seen.add(prefixes_of(request(text(0, shared) + [1000] * more)))
    found = seen.longest(prefixes_of(request(text(0, shared) + [1001] * more)))
    assert shared - max(shared // 16, 64) <= found <= shared


def test_scopes_and_images_tell_prompts_apart():
    def found(**fields):
        return seen.longest(prefixes_of(request([7] * 256, **fields)))

    seen, cat = SeenPrefixes(10_000), (Media(130, 50, "cat"),)
    seen.add(prefixes_of(request([7] * 256, media=cat)))
    assert found(media=cat) == 256
    assert found(media=(Media(130, 50, "dog"),)) == found() == 128
    assert found(media=cat, cache_scope="other") == 0


def test_memory_is_bounded_and_the_oldest_end_goes_first():
    seen, prompts = SeenPrefixes(640), [prefixes_of(request(text(n, 256))) for n in range(3)]
    for prefixes in prompts:
        seen.add(prefixes)
    assert list(map(seen.longest, prompts)) == [128, 256, 256]
    assert len(prefixes_of(request([0] * 1_000_000))) <= 160


def test_conversations_spread_and_then_stay():
    router, targets, homes, routes = ReplicaRouter(), targets_of(4), {}, {}
    for length in (300, 500, 900):
        for user in random.Random(length).sample(range(16), 16):
            if user in routes:
                router.close(routes[user])
            routes[user] = router.open(request(text(user, length)), targets)
            assert homes.setdefault(user, routes[user].target) is routes[user].target
    assert [target.sequences for target in targets] == [4] * 4
    for route in routes.values():
        router.close(route)
    assert not any(target.load for target in targets)
    assert not router._users


def test_a_hot_prefix_is_prefilled_everywhere():
    router, targets = ReplicaRouter(), targets_of(4)
    for user in range(40):
        router.open(request(text(99, 8000) + text(user, 50)), targets)
    assert min(target.sequences for target in targets) >= 5


def test_choices_and_beams_stay_together_while_there_are_slots():
    router, targets, route = ReplicaRouter(), targets_of(2), None
    for beam in range(64):
        route = router.open(request(text(99, 20) + text(beam, beam)), targets, route)
    assert [target.sequences for target in targets] == [64, 0]
    assert router.open(request(text(99, 20)), targets, route).target is targets[1]


@pytest.mark.parametrize("pools", [False, True])
def test_the_prompts_of_one_request_spread(pools):
    """With no cache, even those that are the same."""
    targets = targets_of(2, replace(ROOMY, batching=BatchingLimits(caches_prefixes=not pools)))
    router, route = ReplicaRouter(), None
    for index in range(10):
        route = router.open(request(text(0 if pools else index, 200)), targets, route)
    assert [target.sequences for target in targets] == [5, 5]


def test_data_ranks_are_routed_like_replicas():
    async def main():
        engine, replica = engine_with(data_parallel_size=3, enable_expert_parallel=True), Mock()
        engine.on_ready(0, replica, ROOMY)
        for user in (0, 1, 2, 2, 0, 1):
            await stream_of(engine).submit([(0, request(text(user, 500)))])
        assert [call.args[0].data_rank for call in replica.send.mock_calls] == [0, 1, 2, 2, 0, 1]
        assert engine.limits().max_num_seqs == 3 * 64

    asyncio.run(main())


def test_limits_health_and_metrics_are_of_all_replicas():
    def metric(name, **labels):
        return engine.metrics.registry.get_sample_value(name, {"model_name": "fake"} | labels)

    engine = engine_with(data_parallel_size=2)
    engine.on_ready(0, Mock(), limits(max_model_len=200))
    with pytest.raises(UnavailableError, match="loading"):
        engine.check_health()
    engine.on_ready(1, Mock(), limits(max_model_len=100))
    assert (engine.limits().max_model_len, engine.limits().max_num_seqs) == (100, 16)
    for index, steps in ((0, 5), (1, 3), (0, 7)):
        engine.on_message(index, SchedulerStats(running=2, cache_usage=index / 2, steps=steps))
    assert (metric("vllm:num_requests_running"), metric("vllm:kv_cache_usage_perc")) == (4, 0.25)
    engine.on_loss(0, ReplicaLost("crashed"))
    engine.check_health()
    assert (metric("vllm:num_requests_running"), metric("onward:steps_total")) == (2, 10)
    assert [metric("onward:replica_up", replica=index) for index in "01"] == [0, 1]
    engine.on_loss(1, ReplicaLost("crashed"))
    with pytest.raises(UnavailableError, match="recovering"):
        engine.check_health()


async def step_until(world, *tasks):
    for _ in range(5000):
        await asyncio.sleep(0)
        world.step()
        if all(task.done() for task in tasks):
            return
    pytest.fail("the requests did not end")


def start_reading(world, requests):
    return [asyncio.create_task(read(world, r, random.Random(0))) for r in requests]


def test_a_lethal_prompt_crashes_one_replica_only_and_nobody_waits_for_it():
    async def main():
        world = World(replicas=2, downtime=300)
        requests = [generate(0, [n, 1], 60) for n in range(4)]
        others = start_reading(world, requests)
        await step_until(world, *start_reading(world, [generate(0, [1], 3)]))
        [poison] = start_reading(world, [generate(0, [LETHAL], 5)])
        await step_until(world, *others)
        assert len(world.crashes) == 1
        assert [task.result() for task in others] == list(map(undisturbed, requests))
        await step_until(world, poison)
        assert isinstance(poison.exception(), WorkerError)
        assert list(Counter(world.crashes).values()) == [3]

    asyncio.run(main())


@pytest.mark.parametrize("losses", [[False], [True, True]], ids=["killed", "failed to start"])
def test_a_prompt_does_not_wait_for_its_replica(losses):
    async def main():
        world, long = World(replicas=2, downtime=10**6), generate(0, [1] * 100, 3)
        [task] = start_reading(world, [long])
        await asyncio.sleep(0)
        world.step()
        for crashed in losses:
            world.crash(0, crashed)
        await step_until(world, task)
        assert task.result() == undisturbed(long)

    asyncio.run(main())


@pytest.mark.parametrize("cut_off", [True, False])
def test_a_stream_outlives_two_replicas_that_never_come_back(cut_off):
    async def main():
        world, stream = World(replicas=3, downtime=10**6), generate(0, [1], 30)
        [task] = start_reading(world, [stream])
        await asyncio.sleep(0)
        world.step()
        for _ in range(2):
            lost = next(filter(world.engine.is_busy, range(3)))
            world.crash(lost, crashed=False, cut_off=cut_off)
        assert any(map(world.engine.is_busy, range(3))) == cut_off  # Or else it is isolated.
        world.engine.on_overdue(lost)
        await step_until(world, task)
        assert task.result() == undisturbed(stream)

    asyncio.run(main())


def test_a_loss_is_reported_though_the_processes_never_exit(monkeypatch):
    async def main():
        listener, overdue = Mock(), asyncio.Event()
        listener.on_overdue = lambda _: overdue.set()
        config = ModelOptions("fake").replica_config()
        task = asyncio.create_task(supervisor.Supervisor(config).run(listener))
        await asyncio.wait_for(overdue.wait(), 60)
        assert [call[0] for call in listener.mock_calls] == ["on_loss"]
        assert [call[0] for call in launcher.mock_calls] == ["poll", "kill"]
        task.cancel()

    launcher = Mock(socket=None, wait=asyncio.Event().wait)
    launcher.poll.return_value = {"worker": ProcessStatus(status=1)}
    monkeypatch.setattr(supervisor, "LocalLauncher", lambda *_: launcher)
    monkeypatch.setattr(supervisor, "_OVERDUE_SECONDS", 0)
    asyncio.run(main())


def test_a_replica_that_cannot_start_is_tried_for_as_long_as_another_serves(monkeypatch):
    async def serve(on_message, _):
        on_message(limits(max_model_len=100))
        await asyncio.Future()

    async def fail(*_):
        return ReplicaLost("lost")

    def spawn(config):
        contexts.append(config.worker.max_model_len)
        follow = fail if config.index and len(contexts) < 12 else serve
        return Mock(processes={}, follow=follow, wait_closed=AsyncMock())

    async def main():
        config = ModelOptions("fake", data_parallel_size=2).replica_config()
        engine = Engine(supervisor.Supervisor(config), "fake", True, 0)
        task = asyncio.create_task(engine.run())
        await engine.ready.wait()
        while engine.width < 2:
            engine.check_health()
            await asyncio.sleep(0)
        task.cancel()

    contexts = []
    monkeypatch.setattr(supervisor, "start_replica", spawn)
    monkeypatch.setattr(supervisor, "_BACKOFF_SECONDS", [0] * 6)
    asyncio.run(main())
    assert contexts == [None, None] + [100] * 10
