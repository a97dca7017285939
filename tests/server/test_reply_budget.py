"""Pending replies share one budget, and no tenant or stalled client keeps the others out."""

import asyncio
import json
import random
import tracemalloc
from contextlib import ExitStack
from itertools import accumulate
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward.endpoints.base import json_chunks
from onward.engine import budget as budgets
from onward.engine.budget import MAX_PENDING_BYTES, ReplyBudget, Reservation
from onward.errors import OverloadedError, RequestError
from onward.generation.events import TextDelta
from onward.generation.generation import Choice, OutputOptions
from onward.generation.logprobs import Score, ScoredToken
from onward.inputs.prompt import Prompt
from onward_protocol.sampling import SamplerSettings
from tests.launch import Server, wait_for
from tests.scheduler.fake_worker import generate
from tests.server.world import World, stream_of

MIB = 1 << 20
PENDING = "onward:pending_reply_bytes"


@pytest.fixture
def clock(monkeypatch):
    """The budget's time, which passes only when a test says so."""

    class Clock:
        now = 0

        @classmethod
        def monotonic(cls):
            return cls.now

    monkeypatch.setattr(budgets, "time", Clock)
    monkeypatch.setattr(budgets, "_POLL_SECONDS", 0.001)
    return Clock


def run(main):
    return asyncio.run(asyncio.wait_for(main(), 60))


async def stall(stack, budget, tenant, size, cut):
    reply = stack.enter_context(Reservation(budget, tenant))
    await reply.reserve(size)
    stack.enter_context(reply.stalled(0, lambda: cut.append(tenant)))


def test_stalled_clients_bring_a_429_and_later_make_way(clock):
    async def main():
        budget, cut = ReplyBudget(), []
        with ExitStack() as stack:
            await stall(stack, budget, "other", 3 * MIB, cut)
            for _ in range(6):
                await stall(stack, budget, "flood", 20 * MIB, cut)
            waiting = asyncio.create_task(Reservation(budget, "flood").reserve(20 * MIB))
            await asyncio.sleep(0.01)
            assert not waiting.done()
            clock.now = 5
            with pytest.raises(OverloadedError, match="not read") as refusal:
                await waiting
            assert refusal.value.retry_seconds == 25
            for tenant, size in [("flood", MIB), ("light", 50 * MIB)]:
                with Reservation(budget, tenant) as reply:
                    await reply.reserve(size)
            assert not cut
            clock.now = 30
            await stack.enter_context(Reservation(budget, "flood")).reserve(20 * MIB)
            assert cut == ["flood"]
        assert budget.held == 0

    run(main)


def test_many_stalled_tenants_never_keep_a_small_reply_out(clock):
    async def main():
        budget, cut = ReplyBudget(20 * MIB), []
        with ExitStack() as stack:
            for tenant in range(100):
                await stall(stack, budget, str(tenant), MIB, cut)
                clock.now += 2
                assert budget.held <= budget.limit
        assert len(cut) == 81

    run(main)


def test_small_replies_that_have_begun_do_not_wait_for_stalled_clients(clock):
    async def main():
        budget, cut = ReplyBudget(16 * MIB), []
        with ExitStack() as stack:
            for _ in range(15):
                await stall(stack, budget, "", MIB, cut)
            clock.now = 2
            for _ in range(3):
                reply = stack.enter_context(Reservation(budget))
                await reply.reserve(0)
                await reply.grow(10)
        assert len(cut) == 1

    run(main)


@pytest.mark.parametrize("seed", range(20))
def test_readers_wait_their_turn_and_all_finish_within_the_budget(clock, seed):
    rng, budget = random.Random(seed), ReplyBudget()

    async def ask(tenant):
        with Reservation(budget, tenant) as reply:
            await reply.reserve(rng.choice([0, 0, MIB, 20 * MIB]))
            for _ in range(rng.randint(0, 30)):
                await reply.grow(rng.randint(0, MIB // 2))
                assert budget.held <= budget.limit
                await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*(ask(number % (1 + seed % 3)) for number in range(60)))

    run(main)
    assert (budget.held, len(budget.accounts)) == (0, 0)


def test_half_made_replies_do_not_wait_for_each_other_for_ever(clock):
    async def ask(budget, tenant):
        with Reservation(budget, tenant) as reply:
            for _ in range(150):
                await reply.grow(MIB)
                assert budget.held + budget.overdraft <= 2 * budget.limit
                await asyncio.sleep(0)

    async def main():
        budget = ReplyBudget()
        await asyncio.gather(*(ask(budget, tenant) for tenant in "aabbcc"))
        assert budget.held == budget.overdraft == 0

    run(main)


def test_nobody_waits_for_ever_behind_a_slow_reader(clock):
    async def main():
        budget = ReplyBudget()
        slow = [Reservation(budget) for _ in range(2)]
        await asyncio.gather(*(reply.reserve(1000 * MIB) for reply in slow))
        waiting = asyncio.create_task(Reservation(budget).reserve(50 * MIB))
        await asyncio.sleep(0)
        clock.now = 301
        with pytest.raises(OverloadedError):
            await waiting

    run(main)


def test_a_reply_that_can_never_fit_is_not_told_to_retry():
    async def main():
        reply = Reservation(ReplyBudget())
        await reply.grow(250 * MIB)
        with pytest.raises(RequestError, match="256 MiB: stream it"):
            await reply.grow(100 * MIB)

    run(main)


def test_an_unread_stream_pauses_when_its_rows_fill_the_budget():
    async def main():
        world, budget = World(), ReplyBudget(20_000)
        async with stream_of(world.engine, reservation=Reservation(budget)) as stream:
            await stream.submit([(0, generate(0, [1], 200))])
            for _ in range(100):
                world.step()
            assert world.is_idle()
            assert 15_000 < budget.held < 25_000
            assert len(list(await anext(stream))) < 10
            assert budget.held == 0

    run(main)


VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
)


def lazy(value):
    if isinstance(value, dict):
        return {name: lazy(item) for name, item in value.items()}
    return map(lazy, value) if isinstance(value, list) else value


def chunks_of(fields, take):
    async def describe():
        return fields

    async def main():
        return [take(chunk) async for chunk in json_chunks(describe)]

    return run(main)


@given(VALUES)
def test_json_in_pieces_is_the_same_json(value):
    assert json.loads(b"".join(chunks_of({"a": lazy(value)}, bytes))) == {"a": value}


def test_a_large_choice_is_small_while_it_waits_and_while_it_is_written():
    pieces = [b"\xe4other", *("é%d".encode() % number for number in range(1, 5001))]
    tokenizer = SimpleNamespace(special_ids=frozenset(), token_bytes=pieces.__getitem__)
    sampling, options = SamplerSettings(max_tokens=5000, seed=0), OutputOptions(num_logprobs=20)
    choice, tokens, counted = (
        Choice(0, Prompt([0]), sampling, options, tokenizer),
        range(1, 5001),
        0,
    )

    tracemalloc.start()
    for token in tokens:
        choice.add(token, Score(-0.5, [(0, -token / 4)] * 20))
        counted += choice.pack()
    choice.finish("length")
    chunks_of({"a": ([value for _, value in s.top] * 9 for s in choice.unpack().logprobs)}, len)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counted < 5000 * 400
    assert peak < counted + MIB
    whole, texts = choice.unpack(), [piece.decode() for piece in pieces[1:]]
    assert (whole.content, whole.token_ids) == ([TextDelta("".join(texts))], list(tokens))
    assert list(whole.logprobs) == [
        ScoredToken(pieces[token], offset, -0.5, [(pieces[0], -token / 4)] * 20)
        for token, offset in zip(tokens, accumulate(map(len, texts), initial=0), strict=False)
    ]


@pytest.fixture(scope="module")
def shared(tiny_model):
    with Server(tiny_model, "--tenant-header", "x-team", "--speculate", "off") as running:
        yield running
        assert "Traceback" not in running.output()


def test_clients_of_logits_that_do_not_read(shared):
    logits = {"prompt": [5] * 200, "all_positions": True, "encoding_format": "safetensors"}
    with ExitStack() as stack:
        replies = []
        while not replies or replies[-1].is_success:
            assert len(replies) < 20
            replies.append(
                stack.enter_context(shared.http.stream("POST", "/v1/logits", json=logits))
            )
        assert (replies[-1].status_code, "retry-after" in replies[-1].headers) == (429, True)
        assert MAX_PENDING_BYTES / 4 < shared.metric(PENDING) < MAX_PENDING_BYTES * 3 / 4
        assert shared.http.post("/v1/logits", json={"prompt": "Hi"}).is_success
        assert shared.complete("Hello", max_tokens=2).usage.completion_tokens
        other = shared.http.post("/v1/logits", json=logits, headers={"x-team": "other"})
        assert replies[-2].read() == other.content
    wait_for(lambda: shared.metric(PENDING) == 0)


def test_hundreds_of_requests_with_a_vast_max_tokens_are_served(shared):
    body = {"prompt": "Hi", "max_tokens": 32_000, "logprobs": 20}
    body |= {"logit_bias": {"7": 100}, "stop_token_ids": [7], "min_tokens": 3}

    async def main():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=shared.url, limits=limits, timeout=None) as http:
            posts = [http.post("/v1/completions", json=body) for _ in range(300)]
            return {reply.status_code for reply in await asyncio.gather(*posts)}

    assert asyncio.run(main()) == {200}


def test_a_reply_too_large_to_send_whole_equals_its_stream(shared):
    options = {"n": 16, "max_tokens": 128, "logprobs": 20, "seed": 1, "ignore_eos": True}
    reply = shared.http.post("/v1/completions", json={"prompt": "Hi"} | options)
    assert reply.headers["transfer-encoding"] == "chunked"
    streamed = [[] for _ in range(16)]
    for chunk in shared.complete("Hi", temperature=1, stream=True, extra=options):
        streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.top_logprobs
    assert [choice["logprobs"]["top_logprobs"] for choice in reply.json()["choices"]] == streamed
