"""Measures how much one client can slow another: by flooding the queue, or with a long prompt."""

import asyncio
import random
import statistics
from typing import Annotated

from typer import Option

from harness.own_server import serve
from harness.script import Model, Seed, ServeFlags, print_table, run
from harness.target import RequestResult, Target, chat, failures
from harness.workloads import plain_requests, story
from onward_protocol.errors import OnwardError

_FLOOD = 10
"""Open requests for each slot."""
_READERS = 8


async def fairness(
    model: Model,
    flags: ServeFlags = None,
    slots: Annotated[int, Option(min=2, help="The server's --max-num-seqs.")] = 32,
    probes: Annotated[int, Option(min=2, help="The light tenant's requests in each case.")] = 60,
    output_len: Annotated[int, Option(min=2, help="Mean tokens in the other's replies.")] = 64,
    prompt_len: Annotated[int, Option(min=1, help="Words in the long prompt.")] = 4000,
    slowdown: Annotated[float, Option(min=0, help="Allowed to the median first token.")] = 2,
    pause_ms: Annotated[float, Option(min=0, help="Allowed to a running stream.")] = 500,
    seed: Seed = 0,
) -> list[str]:
    """Start a server, and time one tenant's requests beside another's flood and long prompt."""
    generator = random.Random(seed)
    async with (
        serve(model, ["--max-num-seqs", str(slots), *(flags or [])]) as server,
        server.target(0) as heavy,
        server.target(1) as light,
    ):
        waits = {}
        for case, streams in (("Every slot busy", slots), ("Flooded", _FLOOD * slots)):
            async with heavy.kept_busy(plain_requests(output_len, generator), streams) as results:
                await heavy.wait_for_tokens(slots * output_len)
                waits[case] = await _first_token_ms(light, probes, generator)
            _require_success(results)
        readers = min(_READERS, slots - 1)
        before, during = await _pauses_ms(light, heavy, readers, prompt_len, generator)

    print_table(
        ["Light tenant's first token, ms", "Median", "Mean", "Most"],
        ([case, statistics.median(ms), statistics.mean(ms), max(ms)] for case, ms in waits.items()),
    )
    busy, flooded = map(statistics.median, waits.values())
    print(f"The flood makes the median {flooded / busy:.2f} times as long")
    print(f"The longest pause is {during:.0f} ms beside the long prompt, {before:.0f} ms before")
    problems = []
    if flooded / busy > slowdown:
        problems.append(f"the flood slows the first token more than {slowdown:g} times")
    if during > pause_ms:
        problems.append(f"the long prompt stalls a stream for more than {pause_ms:g} ms")
    return problems


async def _first_token_ms(target: Target, probes: int, generator: random.Random) -> list[float]:
    results = []
    for _ in range(probes):
        results.append(result := await target.ask(chat(story(generator, 16), 1)))
        _require_success(results)
        # A request sent at once would always meet the same phase of a step.
        await asyncio.sleep(generator.random() * result.first_token_seconds)
    return [1000 * result.first_token_seconds for result in results]


async def _pauses_ms(
    light: Target, heavy: Target, readers: int, prompt_len: int, generator: random.Random
) -> tuple[float, float]:
    """The longest gap in running streams before a long prompt is sent, and while it is read."""
    length = 32 + prompt_len // 8  # A step reads far more than 8 words, so they outlast it.
    # So hot a text seldom has a special token, which makes no chunk and would look like a pause.
    requests = [
        chat(story(generator, 16), length, ignore_eos=True, temperature=2, top_k=1000)
        for _ in range(readers)
    ]
    streams = asyncio.gather(*map(light.ask, requests))
    await light.wait_for_tokens(16 * readers)
    long = await heavy.ask(chat(story(generator, prompt_len), 1))
    results = await streams
    _require_success([long, *results])
    if max(result.times[-1] for result in results) < long.times[0]:
        print("The streams ended before the long prompt was read, so its end went unmeasured")
    return (
        1000 * max(result.longest_pause(0, long.sent) for result in results),
        1000 * max(result.longest_pause(long.sent, long.times[0]) for result in results),
    )


def _require_success(results: list[RequestResult]) -> None:
    if problems := failures(results):
        raise OnwardError(problems[0])


if __name__ == "__main__":
    run(fairness)
