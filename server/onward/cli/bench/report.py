"""The figures of a load test, and their table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from onward.cli.bench.client import LoadResult
from onward.cli.bench.stream import CompletedRequest, FailedRequest

_CAUSES_SHOWN = 10

Distribution = dict[str, float]
"""The mean, percentiles and maximum, in milliseconds. Empty when nothing was measured."""


@dataclass(frozen=True)
class Summary:
    """Only completed requests count towards tokens and times."""

    completed: int
    failed: int
    failures: dict[str, int]
    duration: float
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    input_throughput: float
    output_throughput: float
    ttft_ms: Distribution
    itl_ms: Distribution
    tpot_ms: Distribution
    e2el_ms: Distribution


def summarize(run: LoadResult, percentiles: Sequence[float] = (50,)) -> Summary:
    replies = [outcome for outcome in run.outcomes if isinstance(outcome, CompletedRequest)]
    causes = Counter(
        outcome.cause for outcome in run.outcomes if isinstance(outcome, FailedRequest)
    )
    input_tokens = sum(reply.input_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)

    def distribution(seconds: list[float]) -> Distribution:
        if not seconds:
            return {}
        times = np.array(seconds) * 1000
        ranks = {f"p{rank:g}": float(np.percentile(times, rank)) for rank in percentiles}
        return {"mean": float(times.mean()), **ranks, "max": float(times.max())}

    return Summary(
        completed=len(replies),
        failed=causes.total(),
        failures=dict(causes.most_common()),
        duration=run.seconds,
        total_input_tokens=input_tokens,
        total_output_tokens=output_tokens,
        request_throughput=len(replies) / run.seconds,
        input_throughput=input_tokens / run.seconds,
        output_throughput=output_tokens / run.seconds,
        ttft_ms=distribution([r.chunk_times[0] for r in replies]),
        itl_ms=distribution([b - a for r in replies for a, b in pairwise(r.chunk_times)]),
        tpot_ms=distribution(
            [
                (r.latency - r.chunk_times[0]) / (r.output_tokens - 1)
                for r in replies
                if r.output_tokens > 1
            ]
        ),
        e2el_ms=distribution([r.latency for r in replies]),
    )


def print_summary(summary: Summary, console: Console) -> None:
    console.print(
        f"{summary.completed} completed and {summary.failed} failed in {summary.duration:.2f} s"
    )
    for cause, count in list(summary.failures.items())[:_CAUSES_SHOWN]:
        console.print(f"  {count} x {cause}")
    if not summary.completed:
        return
    rates = _table("Throughput", "total", "per second")
    for name, total, rate in (
        ("Requests", summary.completed, summary.request_throughput),
        ("Input tokens", summary.total_input_tokens, summary.input_throughput),
        ("Output tokens", summary.total_output_tokens, summary.output_throughput),
    ):
        rates.add_row(name, f"{total:,}", f"{rate:,.2f}")
    times = _table("Milliseconds", *summary.e2el_ms)
    for name, distribution in (
        ("Time to first token", summary.ttft_ms),
        ("Time between tokens", summary.itl_ms),
        ("Time per output token", summary.tpot_ms),
        ("Latency", summary.e2el_ms),
    ):
        if distribution:
            times.add_row(name, *(f"{value:,.1f}" for value in distribution.values()))
    console.print("", rates, "", times)


def _table(title: str, *headings: str) -> Table:
    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    return Table(title, *columns, box=box.SIMPLE_HEAD, show_edge=False)
