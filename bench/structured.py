"""What a grammar costs a running server: in throughput, and in pauses for other streams.

Run as `python bench/structured.py [--base-url URL]`.
"""

import argparse
import asyncio
import json
from itertools import pairwise
from statistics import median
from time import perf_counter

from onward.cli.bench.client import STREAMED, Server, exchange, run_load
from onward.cli.bench.stream import FailedRequest

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "born": {"type": "integer"},
        "field": {"enum": ["art", "science", "politics"]},
        "known_for": {"type": "string"},
    },
    "required": ["name", "born", "field", "known_for"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}
"""It cannot end within the tokens allowed, so both kinds of run generate the same number."""


def slow_schema(properties: int) -> dict:
    """Each pattern must be intersected with a length, which is slow to compile."""
    strings = {
        f"key{i}": {"type": "string", "pattern": f"^a{{{i % 50}}}[a-z]+{i}$", "maxLength": 200}
        for i in range(properties)
    }
    return {"type": "object", "properties": strings}


def following(schema: dict) -> dict:
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    }


async def load(server: Server, options: argparse.Namespace, fields: dict) -> tuple[float, list]:
    """Tokens per second, and the replies. Sampling keeps drafts from favouring either kind."""
    prompts = [f"List {100 + i} famous people as JSON." for i in range(options.streams)]
    run = await run_load(server, prompts, {"max_tokens": options.tokens, "temperature": 1} | fields)
    if failures := [outcome for outcome in run.outcomes if isinstance(outcome, FailedRequest)]:
        raise SystemExit(failures[0].cause)
    return sum(reply.output_tokens for reply in run.outcomes) / run.seconds, run.outcomes


async def longest_pause(server: Server, options: argparse.Namespace, schema: dict | None) -> str:
    """Between two chunks of any stream, while requests with this schema come one after another."""
    streams = asyncio.create_task(load(server, options, {"ignore_eos": True}))
    notes = set()
    async with server.session() as session:
        await asyncio.sleep(0.1)
        while schema and not streams.done():
            body = {"prompt": "JSON:", "max_tokens": 1, **STREAMED, **following(schema)}
            start = perf_counter()
            reply = await exchange(session, server.url("completions"), body)
            verdict = reply.cause if isinstance(reply, FailedRequest) else "served"
            notes.add((perf_counter() - start, verdict))
            schema = schema | {"title": str(start)}  # So that no cache knows it.
    _, replies = await streams
    # The first chunks wait for the other streams' prompts.
    pause = max(b - a for reply in replies for a, b in pairwise(reply.chunk_times[4:]))
    note = "; slowest after {:.1f} s: {}".format(*max(notes)) if notes else ""
    return f"{pause * 1000:.0f} ms{note}"


async def main(options: argparse.Namespace) -> None:
    server, kinds = Server(options.base_url), [{"ignore_eos": True}, following(PEOPLE)]
    await load(server, options, kinds[1])  # Warms the prefix cache and the grammar's tokenizer.
    runs = [[(await load(server, options, k))[0] for k in kinds] for _ in range(options.repeats)]
    free, bound = map(median, zip(*runs, strict=True))
    print(f"unconstrained: {free:.0f} tokens/s")
    print(f"JSON schema: {bound:.0f} tokens/s ({bound / free:.0%})")
    print("longest pause, undisturbed:", await longest_pause(server, options, None))
    for properties in (1500, 10_000):
        schema = slow_schema(properties)
        pause = await longest_pause(server, options, schema)
        print(
            f"longest pause, beside a slow schema of {len(json.dumps(schema)) >> 10} KiB: {pause}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", default="http://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="for each stream")
    parser.add_argument("--repeats", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
