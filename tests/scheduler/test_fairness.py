"""Tenants, priorities, cache scopes and the prefill budget."""

import itertools
from dataclasses import replace

import numpy as np

from onward_protocol.forward import ForwardOutput, StepTimes
from onward_protocol.multimodal import Media
from tests.scheduler.fake_worker import generate, limits
from tests.scheduler.rig import Rig


def request(request_id, tenant, prompt=(1,), max_tokens=3, priority=0):
    plain = generate(request_id, prompt, max_tokens)
    return replace(plain, tenant=tenant, cache_scope=tenant, priority=priority)


def steps_until_first_token(rig, request):
    rig.submit(request)
    first = len(rig.batches)
    while request.request_id not in rig.inbox.rows:
        assert rig.step()
    return len(rig.batches) - first


def test_tenants_take_turns_and_each_follows_its_own_priorities():
    rig = Rig(limits(max_num_seqs=1))
    flood = [request(n, "flood", priority=-9 if n == 3 else -5) for n in range(4)]
    rig.run(*flood, request(10, "light"), request(11, "light"))
    assert list(rig.inbox.endings) == [3, 10, 0, 11, 1, 2]


def test_a_flood_does_not_lengthen_the_wait_for_a_slot():
    waits = []
    for flood in (4, 200):
        rig = Rig(limits(max_num_seqs=4))
        rig.submit(*(request(n, "flood", max_tokens=20) for n in range(flood)))
        rig.step()
        waits.append(steps_until_first_token(rig, request(999, "light")))
    assert waits[0] == waits[1]


def test_a_long_prompt_shares_the_steps_with_another_tenants():
    rig = Rig(limits(max_num_batched_tokens=8))
    rig.submit(request(0, "flood", [0] * 250), request(1, "flood", [1] * 250))
    rig.step()
    assert steps_until_first_token(rig, request(2, "light", [2] * 24)) <= 2 * 3 + 1


def test_a_prompt_that_does_not_fit_holds_nobody_back_and_is_not_starved():
    rig = Rig(limits(max_model_len=200, num_blocks=51))
    rig.submit(request(0, "heavy", max_tokens=60), request(1, "heavy", [2] * 195, 1))
    for n in range(2, 30):
        rig.step()
        assert steps_until_first_token(rig, request(n, "light", [n % 5], 4)) <= 3
    for n in range(30, 300):
        rig.submit(request(n, "light", [n % 5], 9))
        rig.step()
    assert 1 in rig.inbox.endings


def test_a_stream_of_new_tenants_starves_no_tenant():
    rig = Rig(limits(max_num_seqs=1))
    rig.submit(*(request(n, "steady", max_tokens=1) for n in range(3)))
    for n in range(10, 30):
        rig.submit(request(n, f"new {n}", max_tokens=1), request(-n, f"new {-n}", max_tokens=1))
        rig.step()
    assert {0, 1, 2} <= set(rig.inbox.endings)


def test_a_full_cache_preempts_the_tenant_that_runs_most():
    rig = Rig(limits(max_model_len=32, num_blocks=20))
    rig.run(*(request(n, "flood" if n < 3 else "light", [n], 31) for n in range(4)))
    assert rig.scheduler.stats().preemptions
    assert list(rig.inbox.endings)[:2] == [0, 3]


def test_scopes_share_nothing_and_leave_nothing_behind():
    rig = Rig(limits(max_model_len=16, num_blocks=5))
    for n in range(50):
        [batch] = rig.run(request(n, str(n), [1] * 8, 1))
        assert batch.attention.cached_lens.tolist() == [0]
    [batch] = rig.run(request(50, "49", [1] * 8, 1))
    assert batch.attention.cached_lens.tolist() == [7]
    assert len(rig.scheduler.kv_cache.roots.by_scope) <= 4


def test_chunks_shrink_to_keep_streams_moving_and_only_then():
    sizes = {"max_model_len": 9000, "block_size": 32, "num_blocks": 999}
    rig, seconds = Rig(limits(max_num_batched_tokens=528, **sizes)), []

    def run(batch):
        seconds.append(0.02 + sum(0.002 * (1 + batch.positions / 3000)))
        tokens = batch.sampling.targets.clip(0)
        return ForwardOutput(0, tokens=tokens, times=StepTimes(total=seconds[-1]))

    rig.worker.run, rig.inbox.take = run, lambda _: None
    assert len(rig.run(request(0, "a", [1] * 1056, 1))) == 2
    rig.submit(request(1, "a", max_tokens=400))
    rig.step()
    seconds.clear()
    batches = rig.run(request(2, "a", [2] * 8000, 1))
    assert 0.2 < max(seconds) < 0.3
    assert sum(len(batch.token_ids) > 2 for batch in batches) < 180


def test_an_image_is_prefilled_to_its_end_before_another_begins():
    rig = Rig(limits(max_num_batched_tokens=8, takes_images=True))
    pixels = np.zeros((1, 1, 3), np.uint8)
    requests = [
        replace(generate(i, [i % 4] * 31, 1), tenant=str(i), media=(Media(2, 27, str(i), pixels),))
        for i in range(6)
    ]
    batches = [batch for batch in rig.run(*requests) if batch.multimodal]
    keys = [image.key for batch in batches for image in batch.multimodal.images]
    assert len(list(itertools.groupby(keys))) == 6


def test_a_stream_waits_for_one_image_at_most():
    def images_in_each_step(*others):
        rig, pixels = Rig(limits(takes_images=True)), np.zeros((2, 2, 3), np.uint8)
        rig.submit(*others)
        rig.step()
        tiles = [[Media(1 + 4 * i, 3, f"{n}{i}", pixels) for i in range(3)] for n in range(2)]
        rig.submit(*(replace(generate(n, [n] * 14, 1), media=tuple(tiles[n])) for n in range(2)))
        return [len(batch.multimodal.images) for batch in rig.run() if batch.multimodal]

    assert images_in_each_step() == [6]
    assert images_in_each_step(generate(9, [3], 40)) == [1] * 6
