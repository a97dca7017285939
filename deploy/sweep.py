"""Raises the rate of requests step by step, to find the highest that meets a latency target."""

import math
import random
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from typer import Option

from harness.script import print_table, run
from onward.cli.bench.client import Server, first_model, run_load
from onward.cli.bench.command import DEFAULT_URL, ApiKey, BaseUrl
from onward.cli.bench.prompts import generate_prompts
from onward.cli.bench.report import Summary, summarize
from onward_protocol.errors import OnwardError

_SHARES_OF_CAPACITY = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.2)
_FEWEST_REQUESTS = 10
_LATENCIES = ("First token", "Each later token")


@dataclass(frozen=True)
class Point:
    rate: float
    tokens_per_second: float
    failed: int
    latencies: tuple[float, ...]
    """In milliseconds, in the order of `_LATENCIES`. NaN where nothing was measured."""

    def meets(self, targets: tuple[float, ...]) -> bool:
        pairs = zip(self.latencies, targets, strict=True)
        return not self.failed and all(latency <= target for latency, target in pairs)


async def sweep(
    base_url: BaseUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    ttft_ms: Annotated[float, Option(min=0, help="The target for the first token.")] = 1000,
    tpot_ms: Annotated[float, Option(min=0, help="The target for each later token.")] = 100,
    percentile: Annotated[float, Option(min=0, max=100, help="Held to the targets.")] = 90,
    rate: Annotated[
        list[float] | None,
        Option(min=0.001, show_default="8 around capacity", help="Requests a second. Repeatable."),
    ] = None,
    seconds: Annotated[float, Option(min=0, help="Time at each rate.")] = 60,
    input_len: Annotated[int, Option(min=1, help="Words in a prompt.")] = 128,
    output_len: Annotated[int, Option(min=2, help="Tokens in a reply.")] = 128,
    output: Annotated[Path, Option(help="The chart: .svg, .png or .pdf.")] = Path("sweep.svg"),
) -> list[str]:
    """Draw latency against throughput, and name the highest rate that meets the targets."""
    if output.suffix not in (".svg", ".png", ".pdf") or not output.parent.is_dir():
        raise OnwardError(f"{output} is not a .svg, .png or .pdf file in a folder that exists")
    server = Server(base_url, api_key)
    fields = {"model": await first_model(server), "max_tokens": output_len, "ignore_eos": True}

    async def measure(count: int, rate: float) -> Summary:
        seed = random.getrandbits(62)  # An earlier run's prompts may still be cached.
        prompts = generate_prompts(count, input_len, seed)
        load = await run_load(server, prompts, fields, rate=rate, seed=seed)
        summary = summarize(load, [percentile])
        print(f"{summary.completed} of {count} requests at {rate:.3g} a second", flush=True)
        for cause, times in summary.failures.items():
            print(f"  {times} x {cause}")
        return summary

    if not rate:
        if not (capacity := (await measure(256, math.inf)).request_throughput):
            return ["no request succeeded"]
        rate = [float(f"{share * capacity:.3g}") for share in _SHARES_OF_CAPACITY]
    points, rank = [], f"p{percentile:g}"
    for offered in sorted(rate):
        summary = await measure(max(round(offered * seconds), _FEWEST_REQUESTS), offered)
        latencies = summary.ttft_ms.get(rank, math.nan), summary.tpot_ms.get(rank, math.nan)
        points.append(Point(offered, summary.output_throughput, summary.failed, latencies))

    targets = (ttft_ms, tpot_ms)
    best = highest_that_meets(points, targets)
    print_table(
        ["Requests/s", "Tokens/s", "Failed", *(f"{name}, {rank} ms" for name in _LATENCIES)],
        ([p.rate, p.tokens_per_second, p.failed, *p.latencies] for p in points),
    )
    _chart(points, targets, best, rank).savefig(output)
    print(f"Wrote {output}")
    if not best:
        return ["even the lowest rate misses the targets"]
    print(f"The highest rate that meets the targets is {best.rate:g} requests a second.")
    if best is points[-1]:
        print("No higher rate was tried; --rate names others.")
    return []


def highest_that_meets(points: list[Point], targets: tuple[float, ...]) -> Point | None:
    """A rate that passes above one that failed was lucky, and does not count."""
    passing = takewhile(lambda point: point.meets(targets), points)
    return max(passing, key=lambda point: point.rate, default=None)


def _chart(
    points: list[Point], targets: tuple[float, ...], best: Point | None, rank: str
) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for index, (name, target) in enumerate(zip(_LATENCIES, targets, strict=True)):
        axes = figure.add_subplot(1, len(targets), index + 1)
        places = [(point.tokens_per_second, point.latencies[index]) for point in points]
        axes.plot(*zip(*places, strict=True), marker="o")
        for point, place in zip(points, places, strict=True):
            axes.annotate(f"{point.rate:g}/s", place, (4, -12), textcoords="offset points")
        axes.axhline(target, color="tab:red", linestyle="--", label="Target")
        if best:
            label = f"Highest rate within both targets: {best.rate:g}/s"
            axes.axvline(best.tokens_per_second, color="tab:green", linestyle=":", label=label)
        axes.set(title=name, xlabel="Output tokens a second", ylabel=f"{rank}, ms", yscale="log")
        axes.margins(0.1)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    run(sweep)
