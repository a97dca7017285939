"""Runs one engine through the workloads."""

import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import psutil
from engines.base import Engine, Running
from workloads import Workload

from onward.cli.bench.report import Summary, summarize
from onward_protocol.errors import OnwardError


@dataclass(frozen=True)
class Score:
    tokens_per_second: float
    """The median of `repeats`."""
    repeats: list[float]
    peak_pss_bytes: int
    ready_seconds: float
    arguments: list[str]
    summaries: list[Summary]


@dataclass
class Result:
    scores: dict[str, Score] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Plan:
    """The same for every engine."""

    workloads: list[Workload]
    prompts: dict[str, list[list[str]]]
    sampling: dict[str, float]


def measure(engine: Engine, extra_arguments: list[str], plan: Plan, log: Path) -> Result:
    """The engine restarts only where the next workload wants other settings."""
    result = Result()
    try:
        for settings, workloads in groupby(plan.workloads, lambda w: engine.arguments(w.name)):
            arguments = settings + extra_arguments
            start = perf_counter()
            with engine.start(arguments, log) as running:
                ready = perf_counter() - start
                for workload in workloads:
                    summaries, memory = _repeat(running, workload, plan)
                    figures = [workload.figure(summary) for summary in summaries]
                    score = Score(median(figures), figures, memory, ready, arguments, summaries)
                    result.scores[workload.name] = score
                    print(log.stem, workload.name, *(f"{f:.1f}" for f in figures), file=sys.stderr)
    except OnwardError as error:
        result.error = str(error)
    return result


def _repeat(running: Running, workload: Workload, plan: Plan) -> tuple[list[Summary], int]:
    """Reading PSS slows a process, so it is read during the warm-up and between repeats only."""
    fields: dict[str, Any] = {"max_tokens": workload.max_tokens, **plan.sampling}

    def run(prompts: list[str]) -> Summary:
        summary = summarize(running.load(prompts, fields, workload.concurrency))
        if summary.failed:
            raise OnwardError(f"requests of {workload.name} failed: {summary.failures}")
        return summary

    warm_up, *repeats = plan.prompts[workload.name]
    memory = []
    pool = ThreadPoolExecutor(1)
    warming = pool.submit(run, warm_up)
    pool.shutdown(wait=False)
    while wait([warming], timeout=0.5).not_done:
        memory.append(_tree_pss(running.pid))
    warming.result()
    summaries = []
    for prompts in repeats:
        summaries.append(run(prompts))
        memory.append(_tree_pss(running.pid))
    return summaries, max(memory)


def _tree_pss(pid: int) -> int:
    root = psutil.Process(pid)
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
