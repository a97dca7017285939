"""Checks that a running server is healthy, serves concurrent requests, and counts what it did."""

from harness.script import run
from harness.target import GENERATED, Target
from onward.cli.bench.client import Server, first_model, run_load
from onward.cli.bench.command import DEFAULT_URL, ApiKey, BaseUrl
from onward.cli.bench.prompts import generate_prompts
from onward.cli.bench.report import summarize


async def smoke(base_url: BaseUrl = DEFAULT_URL, api_key: ApiKey = None) -> list[str]:
    """Check a running server in a few seconds."""
    server = Server(base_url, api_key, timeout=120)
    fields = {"model": await first_model(server), "max_tokens": 16}
    prompts = generate_prompts(8, 16, seed=0)
    problems = []
    async with Target(server) as target:
        for path in ("health", "health/live"):
            if cause := await target.probe(path):
                problems.append(f"/{path}: {cause}")
        generated = await target.metric(GENERATED)
        for name, chat in (("chat completions", True), ("completions", False)):
            summary = summarize(await run_load(server, prompts, fields, chat=chat))
            print(f"{summary.completed} of {len(prompts)} {name} in {summary.duration:.2f} s")
            problems += [f"{name}: {cause}" for cause in summary.failures]
        if await target.metric(GENERATED) == generated:
            problems.append(f"{GENERATED} did not move")
    return problems


if __name__ == "__main__":
    run(smoke)
