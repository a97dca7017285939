"""Measures what the prefix cache saves, on requests that share a few long openings."""

import random
from itertools import cycle
from typing import Annotated

from typer import Option

from harness.script import print_table, run
from harness.target import Target
from onward.cli.bench.client import Server, first_model, run_load
from onward.cli.bench.command import DEFAULT_URL, ApiKey, BaseUrl
from onward.cli.bench.prompts import generate_prompts
from onward.cli.bench.report import summarize


async def shared_prefix(
    base_url: BaseUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    num_prompts: Annotated[int, Option(min=2, help="Requests in each of the two runs.")] = 64,
    num_prefixes: Annotated[int, Option(min=1, help="Openings that they share.")] = 2,
    prefix_len: Annotated[int, Option(min=1, help="Words in an opening.")] = 1024,
    input_len: Annotated[int, Option(min=1, help="Words that follow it.")] = 32,
    output_len: Annotated[int, Option(min=1, help="Tokens in a reply.")] = 32,
    max_concurrency: Annotated[int, Option(min=1, help="Requests open at once.")] = 8,
) -> list[str]:
    """Compare prompts that share their openings with prompts of the same length that do not."""
    server = Server(base_url, api_key)
    fields = {"model": await first_model(server), "max_tokens": output_len, "ignore_eos": True}
    rows = []
    async with Target(server) as target:
        for name, count in (("Distinct", num_prompts), ("Shared", num_prefixes)):
            seed = random.getrandbits(62)  # An earlier run's prompts may still be cached.
            prefixes = cycle(generate_prompts(count, prefix_len, seed))
            endings = generate_prompts(num_prompts, input_len, seed + 1)
            prompts = [f"{next(prefixes)} {ending}" for ending in endings]
            hits = -await target.metric("vllm:prefix_cache_hits_total")
            load = await run_load(server, prompts, fields, concurrency=max_concurrency)
            hits += await target.metric("vllm:prefix_cache_hits_total")
            if (summary := summarize(load)).failures:
                return [f"a request failed: {cause}" for cause in summary.failures]
            cached = f"{hits / summary.total_input_tokens:.0%}"
            rows.append([name, cached, summary.ttft_ms["p50"], summary.request_throughput])
    print_table(["Openings", "Tokens cached", "Median first token, ms", "Requests/s"], rows)
    if hits < (num_prompts - num_prefixes) * prefix_len / 2:
        return ["less than half of the repeated text came from the prefix cache"]
    return []


if __name__ == "__main__":
    run(shared_prefix)
